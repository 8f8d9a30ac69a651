"""Arithmetic in place that nothing else can see, such as `fresh += x`, respelled as the plain operator."""

import torch
from torch import fx
from torch.fx import Node

from adamk.passes.capture.nodes import name_of, shape_of

_PLAIN = {
    getattr(torch.ops.aten, f"{name}_").Tensor: getattr(torch.ops.aten, name).Tensor for name in ("add", "mul", "div")
}
_FRESH = {"add", "div", "linear", "matmul", "mul"}
"""Operators whose result shares its memory with nothing."""


def respell_private_writes(graph: fx.Graph) -> None:
    """A write to a value that has another reader, or is a view, stays as it is, and matching refuses it."""
    for node in graph.nodes:
        if node.target in _PLAIN and isinstance(written := node.args[0], Node):
            private = written.op == "call_function" and name_of(written) in _FRESH and len(written.users) == 1
            if private and shape_of(written) == shape_of(node):
                node.target = _PLAIN[node.target]
