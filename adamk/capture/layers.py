"""Which layers do the same thing.

Exporting costs about 0.4 s a layer, and exporting only the first few would miss a model whose later layers differ. So
the whole model first runs on the meta device, and each layer's calls are recorded. Two layers with equal records make
the same calls, with the same constants and shapes, on the same masks and tables, each with its own input, weights and
cache. One export then stands for both.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from adamk.capture.decode import DecodeStep
from adamk.capture.model import Model, Unsupported, blaming


@dataclass(frozen=True)
class StandIns:
    layers: tuple[int, ...]
    """For each layer, the one whose export stands for it."""
    tuples: int | None
    """The length of the tuple that a layer returns, or None if it returns a bare tensor."""


def representatives(model: Model, step: DecodeStep) -> StandIns:
    recorder, arguments = _Recorder(model), step.arguments()
    with ExitStack() as hooks:
        for index, layer in enumerate(model.layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(recorder.enter, index), with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(recorder.leave))
        with blaming("a decode step cannot be traced"), torch.no_grad(), recorder:
            step(*arguments)
    if len(recorder.records) != len(model.layers):
        raise Unsupported(f"only {len(recorder.records)} of {model.layers_path} run")
    firsts: dict[Hashable, int] = {}
    layers = [firsts.setdefault(tuple(record), index) for index, record in enumerate(recorder.records)]
    # With the last layer exported too, the graph shows that the epilogue reads it and no other.
    layers[-1] = len(layers) - 1
    return StandIns(tuple(layers), recorder.tuples)


def layer_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]


class _Recorder(TorchDispatchMode):
    def __init__(self, model: Model) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.path = model.layers_path
        self.weights = model.tensor_names()
        self.records: list[list[Hashable]] = []
        self.tuples: int | None = None
        self.layer: int | None = None
        self.output: Tensor | None = None
        self.local: dict[int, int] = {}
        """The running layer's tensors, by id, numbered in order of appearance."""
        self.alive: list[Tensor] = []
        """Ids tell tensors apart only while none is freed."""

    def enter(self, index: int, _: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        hidden = layer_input(args, kwargs)
        if index != len(self.records) or (index > 0 and hidden is not self.output):
            raise Unsupported(f"{self.path}.{index} does not simply take the result of the layer before it")
        self.layer, self.local = index, {}
        self.records.append([self._label(hidden, made=True)])

    def leave(self, _: nn.Module, __: Any, result: Any) -> None:
        self.tuples = None if isinstance(result, Tensor) else len(result)
        self.output = result if isinstance(result, Tensor) else result[0]
        self.records[-1].append(self._label(result))
        self.layer = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.layer is not None:
            if func is torch.ops.adamk.cached.default:
                args = (args[0], args[1] - self.layer)
            arguments = self._label([*args, *(kwargs or {}).items()])
            self.records[-1].append((func, arguments, self._label(result, made=True)))
        return result

    def _label(self, value: Any, made: bool = False) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(self._label(item, made) for item in value)
        if not isinstance(value, Tensor):
            return repr(value)
        self.alive.append(value)
        key = id(value)
        if key in self.weights:
            return self.weights[key].removeprefix(f"{self.path}.{self.layer}."), value.shape
        if made:
            self.local.setdefault(key, len(self.local))
        return ("own", self.local[key], value.shape, value.dtype) if key in self.local else ("outside", key)
