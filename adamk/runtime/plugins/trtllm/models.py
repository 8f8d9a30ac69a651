"""Puts a subclass in the place of the engine's own model class."""

from functools import cached_property, partial
from importlib import import_module
from types import ModuleType, new_class
from typing import Any

from adamk.errors import InputError, UnavailableError
from adamk.runtime.plugins.trtllm.adapter import Adapter


class _Routed:
    """Comes before the engine's class. Its `__init__` is left alone: it runs on the meta device."""

    @cached_property
    def adamk(self) -> Adapter:
        return Adapter()

    def post_load_weights(self) -> None:
        super().post_load_weights()  # type: ignore[misc]
        self.adamk.loaded(self)

    def forward(self, attn_metadata: Any, input_ids: Any = None, *rest: Any, **inputs: Any) -> Any:
        engine = partial(super().forward, attn_metadata, input_ids, *rest, **inputs)  # type: ignore[misc]
        return engine() if rest else self.adamk.forward(self, attn_metadata, input_ids, inputs, engine)


def take_over(architecture: str) -> type:
    registry = import_engine("tensorrt_llm._torch.models.modeling_utils")
    # Where the engine imports its models lazily, it has this function.
    stock: type | None = getattr(registry, "get_registered_model_class", registry.MODEL_CLASS_MAPPING.get)(architecture)
    if stock is None:
        raise InputError(f"TensorRT-LLM has no model {architecture}. Serve it with `adamk serve`, without --engine.")
    if issubclass(stock, _Routed):
        return stock
    routed = new_class(architecture, (_Routed, stock), exec_body=lambda body: body.update(__module__=__name__))
    registry.register_auto_model(architecture)(routed)
    return routed


def import_engine(module: str = "tensorrt_llm") -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"Cannot import {module}: {error}. Install TensorRT-LLM beside adamk: pip install 'adamk[tensorrt_llm]'."
        ) from error


def __getattr__(name: str) -> type:
    """The engine pickles model classes for its worker, which then asks this module for one by name."""
    if not name.endswith("ForCausalLM"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return take_over(name)
