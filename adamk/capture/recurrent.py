"""Gated DeltaNet. Each version of transformers spells it in another way, with loops and a cache of its own.

So it is recognised by what it computes. The module first runs on the CPU with random values in place of its
projections, and must give what the op gives. In the trace, a marker then stands for all that lies between those.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from adamk.capture.model import Model, blaming
from adamk.capture.trace import Match, Trace, call
from adamk.graph import Op, Weight
from adamk.graph.ops import GatedDelta

_PARTS = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "num_v_heads")
_APART, _FUSED = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"), ("in_proj_qkvz", "in_proj_ba")
_TOKENS, _TOLERANCE = 7, 1e-4


@torch.library.custom_op("adamk::gated_delta", mutates_args=())
def gated_delta(inputs: Sequence[Tensor], weights: Sequence[Tensor], heads: int, key_heads: int, eps: float) -> Tensor:
    raise RuntimeError("adamk::gated_delta is a marker for tracing on the meta device, and holds no data")


@gated_delta.register_fake
def _shape(inputs: Sequence[Tensor], weights: Sequence[Tensor], heads: int, key_heads: int, eps: float) -> Tensor:
    return inputs[2].new_empty(inputs[2].shape)


def recurrent(trace: Trace, node: Node) -> Match | None:
    """The pattern for the marker."""
    match call(node):
        case ("gated_delta", inputs, tensors, *numbers):
            return Match(
                "gated_delta", tuple(inputs), tuple(filter(None, map(trace.weight, tensors))), _attrs(*numbers)
            )
    return None


def mark_mixers(model: Model) -> None:
    """Changes the model. A module of another kind stays as it is, and matching refuses it."""
    for module in model.module.modules():
        if _projections(module) and all(hasattr(module, name) for name in _PARTS) and module.conv1d.bias is None:
            with blaming("its Gated DeltaNet cannot run on the CPU"), torch.no_grad():
                if _computes_the_op(module):
                    module.forward = partial(_marked, module)


def _marked(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    projected = [getattr(module, name)(hidden_states) for name in _projections(module)]
    return module.out_proj(gated_delta(_inputs(module, projected), _weights(module), *_numbers(module)))


def _projections(module: nn.Module) -> Sequence[str]:
    return next((names for names in (_APART, _FUSED) if all(hasattr(module, name) for name in names)), ())


def _inputs(module: Any, projected: Sequence[Tensor]) -> list[Tensor]:
    """Fused projections have a run of rows for each key head."""
    keys, values = module.key_dim, module.value_dim
    if len(projected) == len(_APART):
        return [*torch.split(projected[0], [keys, keys, values], dim=-1), *projected[1:]]
    (vectors, gates), runs = projected, module.num_k_heads
    sizes = [size // runs for size in (keys, keys, values, values)]
    b, a = torch.unflatten(gates, -1, (runs, -1)).chunk(2, dim=-1)
    return [x.flatten(-2) for x in (*torch.split(torch.unflatten(vectors, -1, (runs, -1)), sizes, dim=-1), a, b)]


def _weights(module: Any) -> list[Tensor]:
    return [module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight]


def _numbers(module: Any) -> tuple[int, int, float]:
    return module.num_v_heads, module.num_k_heads, float(module.layer_norm_epsilon)


def _attrs(heads: int, key_heads: int, eps: float) -> dict[str, Any]:
    return {"heads": heads, "key_heads": key_heads, "eps": eps, "copies": 2}


class _Given(nn.Module):
    """In place of a projection."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result.clone()


def _computes_the_op(original: Any) -> bool:
    module, generator, definition = copy.deepcopy(original), torch.Generator().manual_seed(0), GatedDelta()
    widths = {name: getattr(module, name).out_features for name in _projections(module)}
    projected = [torch.randn(1, _TOKENS, width, generator=generator) for width in widths.values()]
    for name, result in zip(widths, projected, strict=True):
        setattr(module, name, _Given(result))
    module.out_proj = nn.Identity()
    weights = _weights(module.to_empty(device="cpu"))
    if len(list(module.parameters())) != len(weights):
        return False
    shapes = tuple(Weight("", tuple(it.shape)) for it in weights)
    op = Op(definition.kind, (), "", module.value_dim, shapes, _attrs(*_numbers(module)))
    for weight, spread in zip(weights, definition.spreads(op), strict=True):
        weight.normal_(*spread, generator=generator)
    inputs = (x[0] for x in _inputs(module, projected))
    wanted, _ = definition.advance(op, torch.zeros(definition.recurrent_state(op).numbers), *inputs, *weights)
    found = module(torch.zeros(1, _TOKENS, module.hidden_size))[0]
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
