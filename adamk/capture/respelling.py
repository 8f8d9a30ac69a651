"""What models and older versions of transformers spell otherwise, put as the patterns expect it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.fx import Node
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from adamk.capture.trace import call, name_of, shape_of
from adamk.capture.view import view_of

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


@contextmanager
def broadcast_masks() -> Iterator[None]:
    """Falcon has its mask made under vmap, whose exported nodes cannot run one by one. Broadcasting gives the same."""
    eager = ALL_MASK_ATTENTION_FUNCTIONS["eager"]

    def mask(**arguments: Any) -> Any:
        return eager(**arguments | {"use_vmap": False})

    with patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, eager=mask):
        yield


def respell_experts(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        match call(node):
            # The token's row for each of its experts. There is no other row to pick.
            case ("index", rows, [Node()]) if shape_of(rows)[0] == 1 and rows.op == "call_function":
                node.target, node.args = torch.ops.aten.expand.default, (rows, list(shape_of(node)))
            # Zeros for the experts on other devices, whose numbers no top-k gives.
            case ("masked_fill_", _, mask, _) if _never_holds(view_of(mask).root):
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)


def _never_holds(mask: Node) -> bool:
    match call(mask):
        case ("ge", places, int() as bound):
            match call(view_of(places).root):
                case ("getitem", picked, 1):
                    match call(picked):
                        case ("topk", scores, _, axis, *_):
                            return bool(shape_of(scores)[axis] <= bound)
    return False
