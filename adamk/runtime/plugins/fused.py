"""Finds a graph's weights among an engine's parameters, which stack some of them and pad the vocabulary."""

from collections.abc import Mapping

from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.errors import InputError

_STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def weight_views(graph: Graph, parameters: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views by the checkpoint's names. Nothing is copied. What is in `own` is not looked for."""
    shapes = graph.tensors()
    by_token = {op.weights[0].name for op in (graph.prologue[0], graph.epilogue[-1]) if op.weights}
    views = dict(own)
    for name, shape in shapes.items():
        if name in own:
            continue
        view = parameters[name].detach() if name in parameters else _part(name, shapes, parameters)
        if name in by_token:
            view = view[: shape[0]]
        if tuple(view.shape) != shape:
            raise InputError(f"The engine's {name} is {list(view.shape)}, and the artifact's {list(shape)}.")
        views[name] = view
    return views


def _part(name: str, shapes: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Tensor]) -> Tensor:
    *path, module, kind = name.split(".")
    for stack, parts in _STACKS.items():
        if module in parts and (whole := ".".join([*path, stack, kind])) in parameters:
            rows = [shapes[".".join([*path, part, kind])][0] for part in parts]
            if len(parameters[whole]) != sum(rows):
                raise InputError(f"The engine's {whole} has {len(parameters[whole])} rows, and the model {sum(rows)}.")
            return parameters[whole].detach().split_with_sizes(rows)[parts.index(module)]
    raise InputError(f"The engine's model has no {name}.")
