"""Finds a graph's weights among an engine's parameters, which stack some of them and pad the vocabulary."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from adamk.artifact.graph import PACKED_COPY, Graph, Op
from adamk.artifact.quantised import orderings
from adamk.errors import InputError

_STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def weight_views(graph: Graph, parameters: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views by the checkpoint's names. Nothing is copied. What is in `own` is not looked for."""
    finder = _Finder(graph, parameters)
    return {name: own[name] if name in own else finder.view(name) for name in graph.tensors()}


def as_the_engine_has_it(
    graph: Graph, weights: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
) -> tuple[Graph, dict[str, Tensor]] | None:
    """The graph and its weights, with the engine's 16-bit matrices wherever only adamk packs one. None if nowhere."""
    finder, plain = _Finder(graph, parameters), {}
    for name in graph.formats().keys() - {name for order in orderings(graph).values() for name in order.matrices}:
        with suppress(InputError):
            plain[name] = finder.view(name)
    if not plain:
        return None

    def unpacked(op: Op, layers: int) -> Op:
        if op.kind != "linear":
            return op
        matrix, *bias = op.weights
        formats = (None if matrix.in_layer(layer) in plain else matrix.format_in(layer) for layer in range(layers))
        return replace(op, weights=(replace(matrix, formats=tuple(formats)), *bias))

    body = tuple(unpacked(op, graph.layers) for op in graph.body)
    return replace(graph, body=body, epilogue=tuple(unpacked(op, 1) for op in graph.epilogue)), {**weights, **plain}


class _Finder:
    def __init__(self, graph: Graph, parameters: Mapping[str, Tensor]) -> None:
        self._shapes, self._parameters = graph.tensors(), parameters
        self._table = graph.prologue[0].weights[0].name
        self._by_token = {self._table, *(weight.name for weight in graph.epilogue[-1].weights)}

    def view(self, name: str) -> Tensor:
        shape, stored = self._shapes[name], name.removesuffix(PACKED_COPY)
        view = self._parameters[stored].detach() if stored in self._parameters else self._part(name)
        if name in self._by_token:
            view = view[: shape[0]]
        dtype = self._parameters.get(self._table, view).dtype
        if (tuple(view.shape), view.dtype) != (shape, dtype):
            raise InputError(
                f"The engine's {name} is {view.dtype} {list(view.shape)}, and the artifact needs {dtype} {list(shape)}."
            )
        return view

    def _part(self, name: str) -> Tensor:
        *path, module, kind = name.split(".")
        for stack, parts in _STACKS.items():
            if module in parts and (whole := ".".join([*path, stack, kind])) in self._parameters:
                stacked = self._parameters[whole].detach()
                rows = [self._shapes[".".join([*path, part, kind])][0] for part in parts]
                if len(stacked) != sum(rows):
                    raise InputError(f"The engine's {whole} has {len(stacked)} rows, and the artifact's {sum(rows)}.")
                return stacked.split_with_sizes(rows)[parts.index(module)]
        raise InputError(f"The engine's model has no {name}. Is it quantised, and the artifact not?")
