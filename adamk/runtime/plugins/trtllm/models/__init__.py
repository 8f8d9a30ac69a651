"""Puts a subclass in the place of the engine's own model class.

A worker is sent only the name of the class's module. It imports that module instead of the engine's own, and expects
the class in the registry afterwards. A worker can outlive an `LLM`, and a module is imported only once, so each
architecture has a module of its own.
"""

import sys
from functools import cached_property, partial
from importlib import import_module
from types import new_class
from typing import Any

from adamk.errors import InputError
from adamk.runtime.plugins.trtllm.adapter import Adapter

_ZOO = "tensorrt_llm._torch.models"
_MODULES = {
    "Glm4MoeForCausalLM": ("glm4_moe", "modeling_glm"),
    "LlamaForCausalLM": ("llama", "modeling_llama"),
    "MistralForCausalLM": ("mistral", "modeling_mistral"),
    "MixtralForCausalLM": ("mixtral", "modeling_mixtral"),
    "NemotronForCausalLM": ("nemotron", "modeling_nemotron"),
    "Phi3ForCausalLM": ("phi3", "modeling_phi3"),
    "Qwen2ForCausalLM": ("qwen2", "modeling_qwen"),
    "Qwen2MoeForCausalLM": ("qwen2_moe", "modeling_qwen_moe"),
    "Qwen3ForCausalLM": ("qwen3", "modeling_qwen3"),
    "Qwen3MoeForCausalLM": ("qwen3_moe", "modeling_qwen3_moe"),
}
"""The plugin's and the engine's."""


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


def take_over(architecture: str) -> None:
    """In the process that starts the engine. An InputError's message is a reason to decline."""
    if architecture not in _MODULES:
        raise InputError(f"The plugin does not serve {architecture}. Use `adamk serve` without --engine.")
    try:
        current = import_module(f"{_ZOO}.modeling_utils").MODEL_CLASS_MAPPING.get(architecture)
        if current and not current.__module__.startswith((f"{_ZOO}.", f"{__name__}.")):
            raise InputError(f"{current.__module__} has replaced the engine's {architecture} with a class of its own.")
        import_module(f"{__name__}.{_MODULES[architecture][0]}")
        register(architecture)  # The module may have been imported before the engine was.
    except (AttributeError, ImportError) as error:
        raise InputError(f"The engine is not built as the plugin expects: {error!r}.") from error


def register(architecture: str) -> None:
    """Can be called again. Outside the engine's processes it does nothing, so all of adamk loads without the engine."""
    if not sys.modules.get("tensorrt_llm"):
        return
    ours, theirs = _MODULES[architecture]
    # Not from the registry, which in a worker leads back to the plugin's module.
    stock = getattr(import_module(f"{_ZOO}.{theirs}"), architecture)
    module = sys.modules[f"{__name__}.{ours}"]
    if not issubclass(routed := getattr(module, architecture, object), stock):
        routed = new_class(architecture, (_Routed, stock), None, lambda body: body.update(__module__=module.__name__))
        setattr(module, architecture, routed)
    import_module(f"{_ZOO}.modeling_utils").register_auto_model(architecture)(routed)
