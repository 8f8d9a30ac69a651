"""Latent attention.

Some versions of transformers cache whole keys and values, and others cache the latent and expand all of it in every
step. So the module is recognised by what it computes: it runs on the CPU beside `_marked`, which takes its place if the
two agree.
"""

import copy
from contextlib import suppress
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from adamk.capture.attention import window_of
from adamk.capture.model import Model
from adamk.capture.trace import Match, NearMiss, Trace, call, shape_of
from adamk.graph.ops import LatentAttention

_LATENT = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_PARTS = (_LATENT | {"q_proj"}, _LATENT | {"q_a_proj", "q_a_layernorm", "q_b_proj"})
_ARGUMENTS = {
    "hidden_states", "position_embeddings", "attention_mask", "cache", "past_key_values", "cache_position", "kwargs",
}  # fmt: skip
"""A module with other parts or arguments may do something that a few tokens would not show."""
_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_TOKENS, _TOLERANCE = 5, 1e-4


@torch.library.custom_op("adamk::latent_attention", mutates_args=())
def latent_attention(
    q: Tensor, k: Tensor, latent: Tensor, plain_q: Tensor, expansion: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """As the op, for tokens that see only each other. The queries and k are [1, tokens, heads, n]."""
    keys, values = (latent @ expansion.T).view(*q.shape[:3], -1).tensor_split([plain_q.shape[-1]], dim=-1)
    scores = torch.einsum("bqhd,bkhd->bhqk", plain_q, keys) + torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0])
    return torch.einsum("bhqk,bkhd->bqhd", (scores * scale + mask).softmax(-1), values).flatten(2)


@latent_attention.register_fake
def _shape(q: Tensor, k: Tensor, latent: Tensor, plain_q: Tensor, expansion: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], len(expansion) - plain_q.shape[2] * plain_q.shape[3])


def latent(trace: Trace, node: Node) -> Match | NearMiss | None:
    """The pattern for the marker."""
    match call(node):
        case ("latent_attention", q, k, latents, plain_q, expansion, mask, scale) if weight := trace.weight(expansion):
            inputs, (_, _, heads, turned) = (q, k, latents, plain_q), shape_of(q)
            if window_of(trace, mask) != 0:
                return NearMiss("latent attention with a mask that is not causal over the whole context", inputs)
            attrs = {"heads": heads, "turned": turned, "scale": scale}
            return Match(LatentAttention.kind, inputs, weights=(weight,), attrs=attrs)
    return None


def mark_latents(model: Model) -> None:
    """Changes the model. A module of another kind stays as it is, and matching refuses it."""
    for module in model.module.modules():
        parts = {name for name, part in module.named_children() if next(part.parameters(), None) is not None}
        if parts not in _PARTS or not signature(module.forward).parameters.keys() <= _ARGUMENTS:
            continue
        if all(getattr(module, name, 0) for name in _SIZES) and module.kv_b_proj.bias is None and _agrees(module):
            module.forward = partial(_marked, module)


def _marked(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    x, plain, turned = hidden_states, module.qk_nope_head_dim, module.qk_rope_head_dim
    direct = getattr(module, "q_proj", None)
    queries = direct(x) if direct else module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
    plain_q, q = torch.split(queries.view(*x.shape[:2], -1, plain + turned), [plain, turned], -1)
    compressed, k = torch.split(module.kv_a_proj_with_mqa(x), [module.kv_lora_rank, turned], -1)
    q, k = (_turned(it, *position_embeddings) for it in (q, k[:, :, None]))
    latents, expansion = module.kv_a_layernorm(compressed), module.kv_b_proj.weight
    return module.o_proj(latent_attention(q, k, latents, plain_q, expansion, attention_mask, module.scaling)), None


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns neighbouring columns. The tables are [1, tokens, n], in two equal halves."""
    cos, sin = (table[:, :, None].chunk(2, dim=-1)[0].repeat_interleave(2, dim=-1) for table in (cos, sin))
    return x * cos + torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2) * sin


class _Mixing(nn.Module):
    """In place of a matrix, which would take seconds to draw: each output is one of the inputs, times a number."""

    def __init__(self, linear: Any, generator: torch.Generator) -> None:
        super().__init__()
        self.places = torch.randint(linear.in_features, (linear.out_features,), generator=generator)
        self.factors = torch.randn(linear.out_features, generator=generator)
        self.shape = linear.weight.shape

    @property
    def weight(self) -> Tensor:
        return torch.zeros(self.shape).scatter_(1, self.places[:, None], self.factors[:, None])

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
        wanted, found = module(**given)[0], _marked(module, **given)[0]  # type: ignore[arg-type]
        return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
    return False
