"""The patterns of the simple ops. A pattern looks back from the node that would give the op's result."""

from dataclasses import replace
from math import isfinite, pi, prod, sqrt
from typing import Any

from torch.fx import Node

from adamk.capture.trace import Match, Trace, beside, call, either_way, shape_of
from adamk.capture.view import view_of
from adamk.graph import Weight


def embedding(trace: Trace, node: Node) -> Match | None:
    match call(node):
        # The other arguments concern gradients.
        case ("embedding", table, index, *_) if (weight := trace.weight(table)) and view_of(index).root is trace.token:
            return Match("embedding", (), (weight,)) if view_of(index).whole else None
    return None


def linear(trace: Trace, node: Node) -> Match | None:
    """x @ matrix.T + bias, written out or as torch's own op."""
    for product, bias in either_way(node, "add"):
        if (weight := trace.weight(bias)) and weight.shape == shape_of(node)[-1:]:
            found = linear(trace, product)
            if found and found.weights[0].shape[:1] == weight.shape and not found.weights[1:]:
                return replace(found, weights=(*found.weights, weight))
    match call(node):
        case ("linear", x, matrix, bias):
            return _linear(trace, x, matrix, bias)
        case ("matmul", x, transposed):
            match call(transposed):
                case ("numpy_T" | "t", matrix) | ("permute", matrix, [1, 0]) if len(shape_of(matrix)) == 2:
                    return _linear(trace, x, matrix, None)
    return None


def _linear(trace: Trace, x: Node, matrix: Node, bias: Node | None) -> Match | None:
    weights = [trace.weight(it) for it in (matrix, bias) if it is not None]
    if trace.is_activation(x) and set(shape_of(x)[:-1]) <= {1} and all(weights):
        return Match("linear", (x,), tuple(filter(None, weights)))
    return None


def layer_norm(trace: Trace, node: Node) -> Match | None:
    """torch's own op, or written out: an RMS norm of x - mean(x), which the model may work out more than once."""
    match call(node):
        case ("layer_norm", x, [width], gain, bias, float() as eps, _) if prod(shape_of(x)) == width:
            weight, offset = _gain(trace, gain)
            weights = [weight, *([] if bias is None else [trace.weight(bias)])]
            if trace.is_activation(x) and all(weights):
                return Match("layer_norm", (x,), tuple(filter(None, weights)), _norm_attrs(eps, offset))
    found = rms_norm(trace, node)
    if found and (x := _uncentred(found.inputs[0])) and prod(shape_of(x)) == shape_of(x)[-1]:
        return replace(found, kind="layer_norm", inputs=(x,))
    return None


def _uncentred(node: Any) -> Node | None:
    match call(node):
        case ("sub", Node() as x, mean, 1) if _averaged(mean) is x:
            return x
    return None


def _averaged(mean: Any) -> Node | None:
    match call(mean):
        case ("mean", Node() as x, [axis], True, _) if axis in (-1, len(shape_of(x)) - 1):
            return x
    return None


def _norm_attrs(eps: float, offset: float) -> dict[str, float]:
    return {"eps": eps} | ({"offset": offset} if offset else {})


def rms_norm(trace: Trace, node: Node) -> Match | None:
    """gain * (x * rsqrt(mean(x ** 2) + eps)), written out or as torch's own op. The gain may be a weight + offset."""
    match call(node):
        case ("rms_norm", x, _, gain, float() as given) if weight := trace.weight(gain):
            return Match("rms_norm", (x,), (weight,), {"eps": given}) if weight.shape == shape_of(x)[-1:] else None
    for gain, normed in either_way(node, "mul"):
        for x, factor in either_way(normed, "mul"):
            weight, offset = _gain(trace, gain)
            if weight and trace.is_activation(x) and weight.shape == shape_of(x)[-1:]:
                eps = _rms_eps(trace, x, factor)
                if eps is not None:
                    return Match("rms_norm", (x,), (weight,), _norm_attrs(eps, offset))
    return None


def plain_rms_norm(trace: Trace, node: Node) -> Match | None:
    """Of each head, without a gain."""
    for x, factor in either_way(node, "mul"):
        if trace.is_activation(x) and len(shape_of(x)) == 4 and (eps := _rms_eps(trace, x, factor)) is not None:
            return Match("plain_rms_norm", (x,), attrs={"size": shape_of(x)[-1], "eps": eps})
    return None


def _gain(trace: Trace, gain: Any) -> tuple[Weight | None, float]:
    for stored, constant in either_way(gain, "add"):
        if (weight := trace.weight(stored)) and (offset := trace.number(constant)) is not None:
            return weight, offset
    return trace.weight(gain), 0.0


def _rms_eps(trace: Trace, x: Node, factor: Any) -> float | None:
    match call(factor):
        case ("rsqrt", total) | ("pow", total, -0.5):
            for mean, eps in either_way(total, "add"):
                match call(_averaged(mean)):
                    case ("pow", same, 2) | ("square", same) if call(same) == call(x) and (same is x or _uncentred(x)):
                        return trace.number(eps)
                    case ("mul", a, b) if a is b is x:
                        return trace.number(eps)
    return None


def activation(trace: Trace, node: Node) -> Match | None:
    match call(node):
        case ("sigmoid" | "silu" | "tanh" as kind, x) | ("gelu" as kind, x, "none"):
            return Match(kind, (x,))
        case ("gelu", x, "tanh"):
            return Match("gelu_tanh", (x,))
        case ("square", rectified) | ("pow", rectified, 2):
            match call(rectified):
                case ("relu", x):
                    return Match("relu2", (x,))
    return _written_gelu(node)


def clamped_swiglu(trace: Trace, node: Node) -> Match | None:
    """(clamp(up, -limit, limit) + 1) * (g * sigmoid(g * alpha)), where g is clamp(gate, max=limit)."""
    for shifted, active in either_way(node, "mul"):
        for clamped, share in either_way(active, "mul"):
            match call(beside(shifted, "add", 1)), call(clamped), call(share):
                case ("clamp", up, low, high), ("clamp", gate, None, int() | float() as limit), ("sigmoid", steeper):
                    alike = trace.is_activation(up) and trace.is_activation(gate) and shape_of(up) == shape_of(gate)
                    alike &= (low, high) == (-limit, limit)
                    for same, constant in either_way(steeper, "mul") if alike else ():
                        if same is clamped and (alpha := trace.number(constant)) is not None:
                            return Match("clamped_swiglu", (gate, up), attrs={"alpha": alpha, "limit": float(limit)})
    return None


def _written_gelu(node: Node) -> Match | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    for halved, gate in either_way(node, "mul"):
        match call(beside(gate, "add", 1)):
            case ("tanh", scaled) if x := beside(halved, "mul", 0.5):
                for same, cubic in either_way(beside(scaled, "mul", sqrt(2 / pi)), "add"):
                    if same is x and call(beside(cubic, "mul", 0.044715)) == ("pow", x, 3):
                        return Match("gelu_tanh", (x,))
    return None


def elementwise(trace: Trace, node: Node) -> Match | None:
    for kind in ("add", "mul"):
        for a, b in either_way(node, kind):
            if trace.is_activation(a) and trace.is_activation(b) and shape_of(a) == shape_of(b):
                return Match(kind, (a, b))
    for factor, x in either_way(node, "mul"):
        if trace.is_activation(factor) and trace.is_activation(x) and prod(shape_of(factor)) == 1:
            return Match("row_scale", (factor, x))
    return None


def learned_scale(trace: Trace, node: Node) -> Match | None:
    for x, factor in either_way(node, "mul"):
        if trace.is_activation(x) and (weight := trace.weight(factor)) and weight.shape == (1,):
            return Match("learned_scale", (x,), (weight,))
    return None


def scale(trace: Trace, node: Node) -> Match | None:
    for x, constant in either_way(node, "mul"):
        if trace.is_activation(x) and (factor := trace.number(constant)) is not None and isfinite(factor):
            return Match("scale", (x,), attrs={"factor": factor})
    match call(node):
        case ("div", x, constant) if trace.is_activation(x) and (divisor := trace.number(constant)):
            return Match("scale", (x,), attrs={"factor": 1 / divisor})
    return None
