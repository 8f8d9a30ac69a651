"""Gated DeltaNet and Mamba-2. Each version of transformers spells them anew, with loops and a cache of its own.

So each is recognised by what it computes. A module first runs on the CPU with random values in place of its
projections, and must give what the op gives. In the trace, a marker then stands for all that lies between those.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from adamk.capture.model import Model, blaming
from adamk.capture.trace import Match, Trace, call
from adamk.graph import Op, Weight
from adamk.graph.ops import GatedDelta, Mamba2, Recurrent
from adamk.graph.ops.norms import GroupRmsNorm

_PARTS = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "num_v_heads")
_APART, _FUSED = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"), ("in_proj_qkvz", "in_proj_ba")
_MAMBA_PARTS = ("in_proj", "conv1d", "A_log", "dt_bias", "D", "norm", "out_proj", "n_groups", "ssm_state_size")
_TOKENS, _TOLERANCE = 7, 1e-4
_NOWHERE: Any = None


@torch.library.custom_op("adamk::gated_delta", mutates_args=())
def gated_delta(inputs: Sequence[Tensor], weights: Sequence[Tensor], heads: int, key_heads: int, eps: float) -> Tensor:
    raise RuntimeError("adamk::gated_delta is a marker for tracing on the meta device, and holds no data")


@torch.library.custom_op("adamk::mamba2", mutates_args=())
def mamba2(inputs: Sequence[Tensor], weights: Sequence[Tensor], heads: int, key_heads: int) -> Tensor:
    raise RuntimeError("adamk::mamba2 is a marker for tracing on the meta device, and holds no data")


@torch.library.custom_op("adamk::group_rms_norm", mutates_args=())
def group_rms_norm(x: Tensor, gain: Tensor, eps: float, groups: int) -> Tensor:
    raise RuntimeError("adamk::group_rms_norm is a marker for tracing on the meta device, and holds no data")


gated_delta.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
mamba2.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
group_rms_norm.register_fake(lambda x, *_: x.new_empty(x.shape))


def recurrent(trace: Trace, node: Node) -> Match | None:
    """The pattern for the markers."""
    match call(node):
        case ("gated_delta" | "mamba2" as kind, inputs, tensors, *numbers):
            return Match(kind, tuple(inputs), tuple(filter(None, map(trace.weight, tensors))), _attrs(*numbers))
        case ("group_rms_norm", x, tensor, eps, groups) if gain := trace.weight(tensor):
            if groups == 1:
                return Match("rms_norm", (x,), (gain,), {"eps": eps})
            return Match("group_rms_norm", (x,), (gain,), {"eps": eps, "groups": groups})
    return None


def mark_mixers(model: Model) -> None:
    """Changes the model. A module of another kind stays as it is, and matching refuses it."""
    for module in model.module.modules():
        if _projections(module) and all(hasattr(module, name) for name in _PARTS) and module.conv1d.bias is None:
            with blaming("its Gated DeltaNet cannot run on the CPU"), torch.no_grad():
                if _computes_the_op(module):
                    module.forward = partial(_marked, module)
        elif all(hasattr(module, name) for name in _MAMBA_PARTS) and module.conv1d.bias is not None:
            with blaming("its Mamba-2 cannot run on the CPU"), torch.no_grad():
                if _computes_mamba(module):
                    module.forward = partial(_marked_mamba, module)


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


def _attrs(*numbers: float) -> dict[str, Any]:
    return dict(zip(("heads", "key_heads", "eps"), numbers, strict=False)) | {"chain_rows": 1}


def _marked_mamba(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    inputs = _mamba_inputs(module, module.in_proj(hidden_states))
    gated = mamba2(inputs, _mamba_weights(module), len(module.D), module.n_groups)
    return module.out_proj(group_rms_norm(gated, module.norm.weight, *_norm_numbers(module.norm)))


def _mamba_inputs(module: Any, projected: Tensor) -> list[Tensor]:
    values, keys = module.intermediate_size, module.n_groups * module.ssm_state_size
    z, v, k, q, a = torch.split(projected, [values, values, keys, keys, len(module.D)], dim=-1)
    return [q, k, v, z, a]


def _mamba_weights(module: Any) -> list[Tensor]:
    return [module.conv1d.weight, module.A_log, module.dt_bias, module.D, module.conv1d.bias]


def _norm_numbers(norm: Any) -> tuple[float, int]:
    return float(norm.variance_epsilon), len(norm.weight) // getattr(norm, "group_size", len(norm.weight))


class _Given(nn.Module):
    """In place of a projection."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result.clone()


def _computes_the_op(original: Any) -> bool:
    module, projected = _on_the_cpu(original, _projections(original))
    if len(list(module.parameters())) != len(weights := _weights(module)):
        return False
    wanted = _result(GatedDelta(), _inputs(module, projected), weights, _attrs(*_numbers(module)))
    return _gives(module, wanted)


def _computes_mamba(original: Any) -> bool:
    """A few tokens might never reach a limit on the step, so that is looked up."""
    module, (projected,) = _on_the_cpu(original, ("in_proj",))
    weights, gain = _mamba_weights(module), getattr(module.norm, "weight", None)
    is_free = tuple(getattr(module, "time_step_limit", None) or (0, inf)) == (0, inf)
    if not is_free or gain is None or len(list(module.parameters())) != len(weights) + 1:
        return False
    gated = _result(Mamba2(), _mamba_inputs(module, projected), weights, _attrs(len(module.D), module.n_groups))
    gain.copy_(torch.linspace(0.5, 1.5, len(gain)))
    norm = Op(
        GroupRmsNorm.kind, (), "", len(gain), (), dict(zip(("eps", "groups"), _norm_numbers(module.norm), strict=True))
    )
    return _gives(module, GroupRmsNorm().forward(norm, _NOWHERE, gated, gain))


def _on_the_cpu(original: Any, projections: Sequence[str]) -> tuple[Any, list[Tensor]]:
    """A copy without its projections, and the random values that stand for the first ones' results."""
    module, generator = copy.deepcopy(original), torch.Generator().manual_seed(0)
    projected = [torch.randn(1, _TOKENS, getattr(module, it).out_features, generator=generator) for it in projections]
    for name, result in zip(projections, projected, strict=True):
        setattr(module, name, _Given(result))
    module.out_proj = nn.Identity()
    return module.to_empty(device="cpu"), projected


def _result(definition: Recurrent, inputs: list[Tensor], weights: list[Tensor], attrs: Mapping[str, Any]) -> Tensor:
    """The op's, once it has filled the weights at random."""
    shapes, generator = tuple(Weight("", tuple(it.shape)) for it in weights), torch.Generator().manual_seed(1)
    op = Op(definition.kind, (), "", inputs[2].shape[-1], shapes, attrs)
    for weight, spread in zip(weights, definition.spreads(op), strict=True):
        weight.normal_(*spread, generator=generator)
    state = torch.zeros(definition.recurrent_state(op).numbers)
    return definition.advance(op, state, *(x[0] for x in inputs), *weights)[0]


def _gives(module: Any, wanted: Tensor) -> bool:
    found = module(torch.zeros(1, _TOKENS, module.hidden_size))[0]
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
