"""Latent attention, as ordinary attention over the keys and values that the latent expands to.

Some versions of transformers cache those, and others cache the latent and expand all of it in every step. So the module
is recognised by what it computes: it runs on the CPU beside `_expanded`, which takes its place if the two agree.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from adamk.capture.model import Model
from adamk.capture.rope import rope
from adamk.capture.trace import Match, NearMiss, Trace, call, shape_of
from adamk.graph import Op
from adamk.graph.ops import Rope, SharedTail

_LATENT = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_PARTS = (_LATENT | {"q_proj"}, _LATENT | {"q_a_proj", "q_a_layernorm", "q_b_proj"})
_ARGUMENTS = {
    "hidden_states", "position_embeddings", "attention_mask", "cache", "past_key_values", "cache_position", "kwargs",
}  # fmt: skip
"""A module with other parts or arguments may do something that a few tokens would not show."""
_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_TOKENS, _TOLERANCE = 5, 1e-4


@torch.library.custom_op("adamk::shared_tail", mutates_args=())
def shared_tail(x: Tensor, tail: Tensor) -> Tensor:
    """x is [1, tokens, heads, head_dim], and the tail [1, tokens, n]."""
    op = Op(SharedTail.kind, (), "", 0, attrs={"head_dim": x.shape[-1]})
    return SharedTail.joined(op, x[0].flatten(1), tail[0]).view(x.shape)


@torch.library.custom_op("adamk::tail_rope", mutates_args=())
def tail_rope(x: Tensor, turned: Tensor) -> Tensor:
    """`turned` is the rope of the last columns of each of x's heads."""
    return torch.cat((x[..., : -turned.shape[-1]], turned), dim=-1)


@shared_tail.register_fake
@tail_rope.register_fake
def _shape(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def latent(trace: Trace, node: Node) -> Match | NearMiss | None:
    """The patterns for the two markers. A pair with a frequency of 0 stays as it is."""
    match call(node):
        case ("shared_tail", x, tail):
            return Match(SharedTail.kind, (x, tail), attrs={"head_dim": shape_of(x)[-1]})
        case ("tail_rope", x, turned) if found := rope(trace, turned):
            if isinstance(found, NearMiss):
                return replace(found, inputs=(x,))
            if found.attrs["scale"] != 1 or "short_context" in found.attrs:
                return NearMiss("latent attention with a rope that scales its result or changes with the length", (x,))
            size = shape_of(x)[-1]
            frequencies = (0.0,) * ((size - shape_of(turned)[-1]) // 2) + found.attrs["frequencies"]
            return Match(Rope.kind, (x,), attrs={**found.attrs, "head_dim": size, "frequencies": frequencies})
    return None


def expand_latents(model: Model) -> list[str]:
    """Changes the model, and gives the obstacles. A module of another kind stays as it is, and matching refuses it."""
    obstacles = []
    for module in model.module.modules():
        parts = {name for name, part in module.named_children() if next(part.parameters(), None) is not None}
        if parts not in _PARTS or not signature(module.forward).parameters.keys() <= _ARGUMENTS:
            continue
        plain, turned, values = (getattr(module, name, 0) for name in _SIZES)
        if not (plain and turned and values):
            continue
        if plain + turned != values or plain % turned:
            obstacles.append(
                f"its latent attention has keys of {plain} + {turned} columns and values of {values}; the kernel needs "
                "them equally wide, with the first number a multiple of the second"
            )
        elif _agrees(module):
            module.forward = partial(_expanded, module)
    return obstacles


def _expanded(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, **rest: Any
) -> tuple[Tensor, None]:
    """Each head's rows of `kv_b_proj` are its key's plain columns and then its value."""
    x, size, heads = hidden_states, module.v_head_dim, (*hidden_states.shape[:2], module.num_heads, -1)
    direct = getattr(module, "q_proj", None)
    q = direct(x) if direct else module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
    compressed, tail = torch.split(module.kv_a_proj_with_mqa(x), [module.kv_lora_rank, module.qk_rope_head_dim], -1)
    both = module.kv_b_proj(module.kv_a_layernorm(compressed)).view(heads)
    q, k = (_turned(it, *position_embeddings) for it in (q.view(heads), shared_tail(both[..., :size], tail)))
    q, k, v = (it.transpose(1, 2) for it in (q, k, both[..., -size:]))
    for name in ("cache", "past_key_values"):
        if rest.get(name) is not None:
            k, v = rest[name].update(k, v, module.layer_idx)
    shares = (torch.matmul(q, k.transpose(2, 3)) * module.scaling + attention_mask).softmax(-1)
    return module.o_proj(torch.matmul(shares, v).transpose(1, 2).flatten(2)), None


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns neighbouring columns at the end of each head. The tables are [1, tokens, n], in two equal halves."""
    tail = x[..., -cos.shape[-1] :]
    cos, sin = (table[:, :, None].chunk(2, dim=-1)[0].repeat_interleave(2, dim=-1) for table in (cos, sin))
    partners = torch.stack((-tail[..., 1::2], tail[..., 0::2]), dim=-1).flatten(-2)
    turned: Tensor = tail_rope(x, tail * cos + partners * sin)
    return turned


class _Mixing(nn.Module):
    """In place of a matrix, which would take seconds to draw: each output is one of the inputs, times a number."""

    def __init__(self, linear: Any, generator: torch.Generator) -> None:
        super().__init__()
        self.places = torch.randint(linear.in_features, (linear.out_features,), generator=generator)
        self.factors = torch.randn(linear.out_features, generator=generator)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.places] * self.factors


def _agrees(original: Any) -> bool:
    module, generator = copy.deepcopy(original), torch.Generator().manual_seed(0)
    x = torch.randn(1, _TOKENS, module.kv_a_proj_with_mqa.in_features, generator=generator)
    for name, part in list(module.named_children()):
        if isinstance(part, nn.Linear):
            setattr(module, name, nn.Identity() if name == "o_proj" else _Mixing(part, generator))
    angles = torch.randn(1, _TOKENS, module.qk_rope_head_dim // 2, generator=generator).repeat(1, 1, 2)
    given = {
        "hidden_states": x,
        "position_embeddings": (angles.cos(), angles.sin()),
        "attention_mask": torch.full((1, 1, _TOKENS, _TOKENS), -torch.inf).triu(1),
    }
    with torch.no_grad(), suppress(Exception):  # A module that wants other tables raises anything.
        for gain in module.to_empty(device="cpu").parameters():
            gain.normal_(1, 0.3, generator=generator)
        wanted, found = module(**given)[0], _expanded(module, **given)[0]  # type: ignore[arg-type]
        return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
    return False
