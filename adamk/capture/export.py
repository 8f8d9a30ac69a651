"""torch.export of a decode step, with only the layers that stand for the others."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from adamk.capture.decode import DecodeStep
from adamk.capture.experts import mark_experts
from adamk.capture.frequencies import Rope
from adamk.capture.layers import StandIns, layer_input
from adamk.capture.model import Model, blaming
from adamk.capture.trace import Trace, call, name_of, shape_of
from adamk.capture.view import view_of

_PLAIN = {
    getattr(torch.ops.aten, f"{name}_").Tensor: getattr(torch.ops.aten, name).Tensor for name in ("add", "mul", "div")
}
_FRESH = {"add", "div", "linear", "matmul", "mul"}
"""Operators whose result shares its memory with nothing."""


def export(model: Model, module: DecodeStep, stand_ins: StandIns, ropes: tuple[Rope, ...] | None) -> Trace:
    names = model.tensor_names()  # First: a weight that layers share is named after one that may be emptied.
    for index, layer in enumerate(model.layers):
        if index not in stand_ins.layers:
            _empty(layer, stand_ins.tuples)
    _unshare(module)
    with blaming("a decode step cannot be exported"), torch.no_grad(), broadcast_masks():
        program = torch.export.export(module, module.arguments(), strict=False)

    respell_private_writes(program.graph)
    respell_experts(program.graph)
    nodes = {node.name: node for node in program.graph.nodes}
    weights, constants, arguments = {}, {}, []
    for spec in program.graph_signature.input_specs:
        node, path = nodes[spec.arg.name], (spec.target or "").removeprefix("model.")
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(node)
        elif spec.kind is InputKind.PARAMETER:
            weights[node] = names[id(model.module.get_parameter(path))]
        elif spec.kind is InputKind.BUFFER and spec.persistent:
            weights[node] = names[id(model.module.get_buffer(path))]
        elif path in model.buffers:
            constants[node] = model.buffers[path]
        elif type(literal := program.constants.get(spec.target or "")) is torch.Tensor and not literal.is_meta:
            constants[node] = literal  # Written out in the model's code, as one is in Falcon's mask.
    token, position, first = arguments
    trace = Trace(program.graph, token, position, first, weights, constants, ropes, model.layers_path)
    mark_experts(trace)
    drop_idle_writes(trace)
    return trace


def _unshare(root: nn.Module) -> None:
    """Gives each owner of a module a copy with the same weights, or torch would not name nodes by their layers' paths.

    Where the `kernels` package is installed, transformers makes the rope function a module that all layers share.
    """
    seen = set()
    for owner in root.modules():
        for name, child in owner._modules.items():
            if child in seen:
                setattr(owner, name, copy.copy(child))
            seen.add(child)


def _empty(layer: nn.Module, tuples: int | None) -> None:
    """Makes the layer hand its input on. It keeps its place, so the others keep their indices and their masks."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        hidden = layer_input(args, kwargs)
        return hidden if tuples is None else (hidden, *[None] * (tuples - 1))

    layer.forward = forward
    for name, _ in list(layer.named_children()):
        delattr(layer, name)


def respell_private_writes(graph: fx.Graph) -> None:
    """A write to a value that has another reader, or is a view, stays as it is, and matching refuses it."""
    for node in graph.nodes:
        if node.target in _PLAIN and isinstance(written := node.args[0], Node):
            private = written.op == "call_function" and name_of(written) in _FRESH and len(written.users) == 1
            if private and shape_of(written) == shape_of(node):
                node.target = _PLAIN[node.target]


def drop_idle_writes(trace: Trace) -> None:
    """A rope for images copies parts of its tables from those of other axes. For text, all axes have the same."""
    for node in list(trace.graph.nodes):
        match call(node):
            case ("copy_", old, new, _) if trace.is_table(old) and trace.is_table(new):
                if all(trace.evaluate(old, at).equal(trace.evaluate(new, at)) for at in (1, 97, 5003)):
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    trace.graph.erase_node(node)


@contextmanager
def broadcast_masks() -> Iterator[None]:
    """Falcon has its mask made under vmap, whose exported nodes cannot run one by one. Broadcasting gives the same."""
    eager = ALL_MASK_ATTENTION_FUNCTIONS["eager"]

    def mask(**arguments: Any) -> Any:
        return eager(**arguments | {"use_vmap": False})

    with patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, eager=mask):
        yield


def respell_experts(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        match call(node):
            # The token's row for each of its experts. There is no other row to pick.
            case ("index", rows, [Node()]) if shape_of(rows)[0] == 1 and rows.op == "call_function":
                node.target, node.args = torch.ops.aten.expand.default, (rows, list(shape_of(node)))
            # Zeros for the experts on other devices, whose numbers no top-k gives.
            case ("masked_fill_", _, mask, _) if _never_holds(view_of(mask).root):
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)


def _never_holds(mask: Node) -> bool:
    match call(mask):
        case ("ge", places, int() as bound):
            match call(view_of(places).root):
                case ("getitem", picked, 1):
                    match call(picked):
                        case ("topk", scores, _, axis, *_):
                            return bool(shape_of(scores)[axis] <= bound)
    return False
