"""The pattern of attention, softmax(q @ cached(k).T * scale + mask) @ cached(v), with soft cap, sinks and window."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node
from transformers import DynamicCache

from adamk.capture import patterns
from adamk.capture.decode import SLOTS
from adamk.capture.model import Model, Unsupported, blaming
from adamk.capture.trace import Match, NearMiss, Trace, bare, call, either_way, shape_of
from adamk.capture.view import numbered, view_of
from adamk.graph import Weight

_FAR = 2**31 - 1
"""The kernel counts positions in 32 bits, so a window that reaches this far back is none."""


def attention(trace: Trace, node: Node) -> Match | NearMiss | None:
    match call(node):
        case ("matmul", shares, values):
            masked, sinks = _softmaxed(trace, shares)
            for scores, mask in either_way(masked, "add"):
                if trace.is_activation(scores) and isinstance(mask, Node) and not trace.is_activation(mask):
                    found = _attention(trace, node, scores, mask, values)
                    return replace(found, weights=sinks) if isinstance(found, Match) else found
    return None


def _softmaxed(trace: Trace, shares: Node) -> tuple[Node | None, tuple[Weight, ...]]:
    """The scores that these are the softmax of, and any sinks: a last score for each head, whose share is dropped."""
    match call(shares):
        case ("softmax", scores, -1 | 3, _):
            return _uncentred(scores), ()
    kept = view_of(shares)
    match call(kept.root):
        case ("softmax", both, -1 | 3, _) if kept.numbers.equal(numbered(kept.root)[..., :-1]):
            match call(_uncentred(both)):
                case ("cat", [Node() as scores, Node() as last], -1 | 3) if (view := view_of(last)).whole:
                    sinks = trace.weight(view.root)
                    if sinks and shape_of(last) == (1, *sinks.shape, 1, 1):
                        return scores, (sinks,)
    return None, ()


def _uncentred(scores: Node) -> Node:
    """Taking the highest score off them all changes no softmax."""
    match call(scores):
        case ("sub", Node() as before, highest, 1):
            match call(highest):
                case ("getitem", found, 0) if call(found) in (("max", before, -1, True), ("max", before, 3, True)):
                    return before
    return scores


def _attention(trace: Trace, node: Node, scores: Any, mask: Node, values: Node) -> Match | NearMiss | None:
    scores, scale = _unscaled(trace, scores)
    capped = {}
    match call(scores):
        case ("tanh", shrunk) if scale > 0:
            scores, factor = _unscaled(trace, shrunk)
            capped, scale = {"cap": scale}, scale * factor
    match call(scores):
        case ("matmul", q, keys) if trace.is_activation(q) and len(shape_of(q)) == 4:
            _, heads, _, head_dim = shape_of(q)
            k, v = _appended(trace, node, keys, heads, transposed=True), _appended(trace, node, values, heads)
            if k is None or v is None or not shape_of(q) == shape_of(node) == (1, heads, 1, head_dim):
                return None
            if shape_of(k) != shape_of(v):
                return None
            window = window_of(trace, mask)
            if window is None:
                return NearMiss("attention with a mask that is neither causal nor a sliding window", (q, k, v))
            shape = {"heads": heads, "kv_heads": shape_of(k)[1], "head_dim": head_dim}
            return Match("attention", (q, k, v), attrs={**shape, "scale": scale, "windows": (window,), **capped})
    return None


def _unscaled(trace: Trace, scores: Any) -> tuple[Any, float]:
    """What a chain of constant factors starts from, and their product."""
    scale = 1.0
    while scaled := patterns.scale(trace, scores):
        scale *= scaled.attrs["factor"]
        scores = bare(scaled.inputs[0])
    return scores, scale


def _appended(trace: Trace, node: Node, entries: Node, heads: int, transposed: bool = False) -> Node | None:
    """What this layer appends to its cache, if `entries` is that cache with each head repeated for its group."""
    view = view_of(entries)
    match call(view.root):
        case ("cached", Node() as new, layer) if layer == trace.layer(node):
            match shape_of(view.root):
                case (1, kv_heads, slots, _) if slots == SLOTS and shape_of(new)[2] == 1 and heads % kv_heads == 0:
                    # The product itself repeats a lone head.
                    repeats = 1 if kv_heads == 1 and shape_of(entries)[:2] == (1, 1) else heads // kv_heads
                    wanted = numbered(view.root).repeat_interleave(repeats, dim=1)
                    if view.numbers.equal(wanted.mT if transposed else wanted):
                        return new
    return None


def window_of(trace: Trace, mask: Node) -> int | None:
    """The positions that a token sees, its own included: 0 for all, None if the mask is of another kind."""
    match call(mask):
        # What is added to every visible score alike does not matter: softmax takes it out again.
        case ("where", seen, Node() as same, float() as hidden) if hidden < -1e30 and shape_of(same) == ():
            if trace.is_table(seen) and shape_of(seen) == (1, 1, 1, SLOTS):
                return _measure(trace, seen)
    return None


def _measure(trace: Trace, seen: Node) -> int | None:
    def sees(position: int, first: int) -> list[bool]:
        return trace.evaluate(seen, position, first).flatten().tolist()

    if sees(_FAR, 0)[0]:
        reach = _FAR + 1
    else:
        reach = _FAR + 1 - bisect_left(range(_FAR + 1), True, key=lambda first: sees(_FAR, first)[0])
    # Both edges, at positions on both sides of the first that loses sight of the start. Chunked masks fail here.
    for position in {0, 1, SLOTS, reach - 1, reach, reach + 1, 3 * reach + 2, _FAR - 1}:
        for first in {0, max(position - reach - 1, 0), max(position - 2, 0)}:
            wanted = [position - reach < key <= position for key in range(first, first + SLOTS)]
            if 0 <= position <= _FAR and sees(position, first) != wanted:
                return None
    return None if reach == 0 else 0 if reach > _FAR else reach


def check_against_cache(model: Model, windows: Mapping[int, int]) -> None:
    """transformers also applies a window by dropping cache entries. If the two differ, it has no one answer."""
    with blaming("transformers cannot make its cache"):
        cache = DynamicCache(config=model.module.config)
    kept = [getattr(layer, "sliding_window", None) for layer in cache.layers]
    for layer, cropped in enumerate(kept):
        masked = windows.get(layer, cropped)
        if cropped and cropped != masked and cropped < getattr(model.config, "max_position_embeddings", _FAR):
            raise Unsupported(
                f"in layer {layer}, transformers' cache keeps {cropped} positions but its mask shows "
                f"{masked or 'all'}; remove sliding_window, attention_chunk_size or layer_types if the model was "
                "trained without them"
            )
