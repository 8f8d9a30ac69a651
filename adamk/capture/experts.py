"""A mixture of experts, as transformers' `batched_mm` backend states it: gather the chosen matrices, then multiply.

Its ops do not end at nodes of their own: a route is two tensors, and gate and up are halves of one product. So each
mixture that is recognised gets a node for every op, with the op attached, before the other patterns run.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from adamk.capture.trace import Match, NearMiss, Trace, beside, call, either_way, name_of, shape_of
from adamk.capture.view import is_plain, numbered, view_of
from adamk.graph import Weight

_FOUND = "adamk_match"
_FIRST = {".gate_up_proj": ("gate_proj", "up_proj"), ".up_proj": ("up_proj",)}
"""An expert's first matrix, and its parts. Some experts have no gate."""


def marked(trace: Trace, node: Node) -> Match | NearMiss | None:
    """The pattern for what `mark_experts` found."""
    found: Match | NearMiss | None = node.meta.get(_FOUND)
    return found


def mark_experts(trace: Trace) -> None:
    """Changes the step's graph. What it does not recognise stays as it is, and matching refuses it."""
    for node in list(trace.graph.nodes):
        if found := _weighted_sum(node):
            _mark(trace, node, *found)


class _Product(NamedTuple):
    stack: Weight
    """As `[experts, out, in]`, however the model holds it."""
    chosen: Node
    x: Node
    bias: Weight | None = None


def _mark(trace: Trace, total: Node, parts: Node, weights: Node) -> None:
    if not (down := _product(trace, parts)):
        return
    down_stack, chosen, gated, down_bias = down
    ups = [
        (node, found)
        for node in trace.graph.nodes
        if (found := _product(trace, node)) and found.chosen is chosen and found.stack.name.endswith(tuple(_FIRST))
    ]
    if len(ups) != 1 or not view_of(gated).whole:
        return
    ((up, (up_stack, _, repeated, up_bias)),) = ups
    stem, dot, matrix = up_stack.name.rpartition(".")
    names = _FIRST[dot + matrix]
    if bool(up_bias) != bool(down_bias) or not (halves := _halves(up, len(names), interleaved=bool(up_bias))):
        return
    top, source = prod(shape_of(chosen)), view_of(repeated)
    if not source.numbers.flatten().equal(numbered(source.root).flatten().repeat(top)):
        return

    other = NearMiss("a router that is neither a softmax nor a biased sigmoid, with one top-k", (weights, chosen))
    known = _route(weights, chosen) or _gained_route(trace, weights, chosen) or _sigmoid_route(trace, weights, chosen)
    route = _insert(trace, up, (1, 2 * top), known or other)
    experts, rows, columns = up_stack.shape
    rows, made = rows // len(names), []
    for half in names:
        stack = Weight(f"{stem}.{half}.weight", (experts, rows, columns))
        own = stack, *[Weight(f"{stem}.{half}.bias", stack.shape[:2])] * bool(up_bias)
        made.append(_insert(trace, up, (top, rows), Match("expert_linear", (source.root, route), own)))
    for reader, value, half_number in halves:
        reader.replace_input_with(value, made[half_number])

    stack = Weight(f"{down_stack.name}.weight", down_stack.shape)
    own = stack, *[Weight(f"{down_stack.name}.bias", stack.shape[:2])] * bool(down_bias)
    summed = Match("expert_sum", (gated, route), own)
    total.replace_all_uses_with(_insert(trace, total, shape_of(total), summed))


def _insert(trace: Trace, before: Node, shape: tuple[int, ...], found: Match | NearMiss) -> Node:
    with trace.graph.inserting_before(before):
        node = trace.graph.call_function(_op, found.inputs)
    value = torch.empty(shape, device="meta")
    node.meta = {"val": value, "nn_module_stack": before.meta["nn_module_stack"], _FOUND: found}
    return node


def _op(*inputs: Any) -> None:
    """The target of a marked node, which never runs."""


def _weighted_sum(node: Node) -> tuple[Node, Node] | None:
    """The sum of `top` rows, each times a number. Gives the rows and the numbers."""
    match call(node):
        case ("sum", terms, [int() as axis], *_) if is_plain(terms) and shape_of(terms)[1:]:
            if axis not in (-2, len(shape_of(terms)) - 2):
                return None
            product, top = view_of(terms), shape_of(terms)[-2]
            for parts, weights in either_way(product.root, "mul") if product.whole else ():
                if isinstance(parts, Node) and isinstance(weights, Node) and shape_of(weights)[-2:] == (top, 1):
                    rows, numbers = view_of(parts), view_of(weights)
                    if rows.whole and numbers.whole and prod(shape_of(weights)) == top:
                        return rows.root, numbers.root
    return None


def _product(trace: Trace, node: Node) -> _Product | None:
    """stack[chosen] @ x, with a column of x for each chosen expert; or x @ stack[chosen] + bias[chosen], with a row.

    checkpoint/tensors/interleaved.py tells the two layouts apart by the bias, so there must be no third.
    """
    match call(node):
        case ("bmm", gathered, x) if shape_of(x)[-1] == 1 and (found := _gathered(trace, gathered)):
            return _Product(*found, x)
        case ("add" | "add_", Node() as rows, Node() as biases, 1) if added := _gathered(trace, biases):
            (bias, chosen), product = added, view_of(rows)
            match call(product.root):
                case ("bmm", x, gathered) if shape_of(x)[-2] == 1 and (found := _gathered(trace, gathered)):
                    (experts, columns, size), name = found[0].shape, found[0].name
                    private = product.whole and len(rows.users) == len(product.root.users) == 1
                    own = found[1] is chosen and bias == Weight(f"{name}_bias", (experts, size))
                    if private and own and shape_of(rows) == shape_of(biases):
                        node.target = torch.ops.aten.add.Tensor
                        return _Product(Weight(name, (experts, size, columns)), chosen, x, bias)
    return None


def _gathered(trace: Trace, node: Node) -> tuple[Weight, Node] | None:
    """weight[chosen]"""
    match call(node):
        case ("index", whole, [Node() as index]) if weight := trace.weight(whole):
            match call(index):
                case ("clamp", inner, 0, last) if last == weight.shape[0] - 1:
                    index = inner
            return (weight, view.root) if (view := view_of(index)).whole else None
    return None


def _halves(product: Node, count: int, interleaved: bool) -> list[tuple[Node, Node, int]]:
    """Each reader of the product, the view that it reads, and which half that is. Empty if one reads anything else."""
    both = numbered(product).squeeze(-1)
    halves = (both[..., 0::2], both[..., 1::2]) if interleaved else both.chunk(count, dim=-1)
    found, views = [], [product]
    for value in views:
        for reader in value.users:
            if view_of(reader).root is product:
                views.append(reader)
            elif reader.users:
                numbers = view_of(value).numbers
                if not (same := [number for number, half in enumerate(halves) if half.equal(numbers)]):
                    return []
                found.append((reader, value, same[0]))
    return found


def _route(weights: Node, chosen: Node) -> Match | None:
    """The top of a softmax, perhaps divided by its own sum. That is also the softmax of the top."""
    if (values := _softmaxed(weights)) and (scores := _top_of(values, chosen)):
        normalised = True
    else:
        values = _normalised(weights) or weights
        scores, normalised = _softmaxed(_top_of(values, chosen)), values is not weights
    attrs = {"top": shape_of(chosen)[-1], "normalise": int(normalised)}
    return Match("route", (scores,), attrs=attrs) if scores else None


def _gained_route(trace: Trace, weights: Node, chosen: Node) -> Match | None:
    """The same times gains[chosen]."""
    for shares, factors in either_way(weights, "mul"):
        match _gathered(trace, factors):
            case (gains, places) if places is chosen and (found := _route(shares, chosen)):
                if gains.shape == shape_of(found.inputs[0])[1:] and shape_of(factors) == shape_of(shares):
                    return replace(found, weights=(gains,), attrs={**found.attrs, "gains": 1})
    return None


def _sigmoid_route(trace: Trace, weights: Node, chosen: Node) -> Match | None:
    """The sigmoids of the top of sigmoid + bias, perhaps divided by their sum, and perhaps times a constant."""
    scale = 1.0
    for unscaled, factor in either_way(weights, "mul"):
        if isinstance(factor, int | float):
            weights, scale = unscaled, float(factor)
    gathered = _normalised(weights, 1e-20) or _normalised(weights) or weights
    match call(gathered), call(chosen):
        case ("gather", gates, -1 | 1, places, _), ("getitem", picked, 1) if places is chosen:
            match call(gates), call(picked):
                case ("sigmoid", scores), ("topk", merits, top, -1 | 1, True, _) if len(shape_of(scores)) == 2:
                    for same, added in either_way(_unmasked(merits), "add"):
                        if same is gates and (bias := trace.weight(added)) and bias.shape == shape_of(scores)[1:]:
                            attrs = {"top": top, "normalise": int(gathered is not weights), "scale": scale}
                            return Match("route", (scores,), (bias,), attrs)
    return None


def _unmasked(merits: Node) -> Node:
    """DeepSeek's router first keeps the best groups of experts. Most models that share its code keep every group."""
    match call(merits):
        case ("masked_fill", Node() as whole, mask, _):
            match call(mask):
                case ("bitwise_not", kept) if name_of(kept) == "to":
                    match call(marks := view_of(kept.args[0]).root):
                        case ("scatter_", _, 1, places, 1) if shape_of(places) == shape_of(marks):
                            if name_of(places) == "getitem" and name_of(places.args[0]) == "topk" and places.args[1]:
                                marks.target = torch.ops.aten.scatter.value
                                return whole
    return merits


def _softmaxed(node: Node | None) -> Node | None:
    match call(node):
        case ("softmax", x, -1 | 1, _) if len(shape_of(x)) == 2:
            return cast(Node, x)
    return None


def _top_of(values: Node, chosen: Node) -> Node | None:
    """What these are the highest values of, and their places in."""
    match call(values), call(chosen):
        case ("getitem", picked, 0), ("getitem", same, 1) if picked is same:
            match call(picked):
                case ("topk", x, _, -1 | 1, True, _):
                    return cast(Node, x)
    return None


def _normalised(node: Node, eps: float = 0) -> Node | None:
    """The values that the node divides by their sum + eps. It may do so in place, if nothing else reads them."""
    match call(node):
        case ("div" | "div_", Node() as values, divisor):
            total, readers = beside(divisor, "add", eps) if eps else divisor, {it for it in values.users if it.users}
            match call(total):
                case ("sum", same, [-1 | 1], True, _) if same is values and readers == {node, total}:
                    node.target = torch.ops.aten.div.Tensor
                    return cast(Node, values)
    return None
