"""torch.export of a decode step, with only the layers that stand for the others."""

import copy
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind

from adamk.capture.decode import DecodeStep
from adamk.capture.experts import mark_experts
from adamk.capture.frequencies import Rope
from adamk.capture.layers import StandIns, layer_input
from adamk.capture.model import Model, blaming
from adamk.capture.respelling import broadcast_masks, respell_experts, respell_private_writes
from adamk.capture.trace import Trace


def export(model: Model, module: DecodeStep, stand_ins: StandIns, ropes: tuple[Rope, ...]) -> Trace:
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
        elif path in model.buffers:
            constants[node] = model.buffers[path]
        elif type(literal := program.constants.get(spec.target or "")) is torch.Tensor and not literal.is_meta:
            constants[node] = literal  # Written out in the model's code, as one is in Falcon's mask.
    token, position, first = arguments
    trace = Trace(program.graph, token, position, first, weights, constants, ropes, model.layers_path)
    mark_experts(trace)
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
