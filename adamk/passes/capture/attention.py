"""The pattern of attention: softmax(q @ cached(k).T * scale + mask) @ cached(v), with or without a soft cap."""

from typing import Any

from torch.fx import Node

from adamk.passes.capture import patterns
from adamk.passes.capture.decode import SLOTS
from adamk.passes.capture.nodes import bare, call, either_way, shape_of
from adamk.passes.capture.step import Match, NearMiss, Step
from adamk.passes.capture.view import numbered, view_of
from adamk.passes.capture.window import window_of


def attention(step: Step, node: Node) -> Match | NearMiss | None:
    match call(node):
        case ("matmul", shares, values):
            match call(shares):
                case ("softmax", masked, -1 | 3, _):
                    for scores, mask in either_way(masked, "add"):
                        if step.is_activation(scores) and isinstance(mask, Node) and not step.is_activation(mask):
                            return _attention(step, node, scores, mask, values)
    return None


def _attention(step: Step, node: Node, scores: Any, mask: Node, values: Node) -> Match | NearMiss | None:
    scores, scale = _unscaled(step, scores)
    capped = {}
    match call(scores):
        case ("tanh", shrunk) if scale > 0:
            scores, factor = _unscaled(step, shrunk)
            capped, scale = {"cap": scale}, scale * factor
    match call(scores):
        case ("matmul", q, keys) if step.is_activation(q) and len(shape_of(q)) == 4:
            _, heads, _, head_dim = shape_of(q)
            k, v = _appended(step, node, keys, heads, transposed=True), _appended(step, node, values, heads)
            if k is None or v is None or not shape_of(q) == shape_of(node) == (1, heads, 1, head_dim):
                return None
            if shape_of(k) != shape_of(v):
                return None
            window = window_of(step, mask)
            if window is None:
                return NearMiss("attention with a mask that is neither causal nor a sliding window", (q, k, v))
            shape = {"heads": heads, "kv_heads": shape_of(k)[1], "head_dim": head_dim}
            return Match("attention", (q, k, v), attrs={**shape, "scale": scale, "windows": (window,), **capped})
    return None


def _unscaled(step: Step, scores: Any) -> tuple[Any, float]:
    """What a chain of constant factors starts from, and their product."""
    scale = 1.0
    while scaled := patterns.scale(step, scores):
        scale *= scaled.attrs["factor"]
        scores = bare(scaled.inputs[0])
    return scores, scale


def _appended(step: Step, node: Node, entries: Node, heads: int, transposed: bool = False) -> Node | None:
    """What this layer appends to its cache, if `entries` is that cache with each head repeated for its group."""
    view = view_of(entries)
    match call(view.root):
        case ("cached", Node() as new, layer) if layer == step.layer(node):
            match shape_of(view.root):
                case (1, kv_heads, slots, _) if slots == SLOTS and shape_of(new)[2] == 1 and heads % kv_heads == 0:
                    # The product itself repeats a lone head.
                    repeats = 1 if kv_heads == 1 and shape_of(entries)[:2] == (1, 1) else heads // kv_heads
                    wanted = numbered(view.root).repeat_interleave(repeats, dim=1)
                    if view.numbers.equal(wanted.mT if transposed else wanted):
                        return new
    return None
