"""A mixture's tensors as checkpoints hold them: a matrix for each expert, or transformers' fused ones."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.checkpoint.tensors.interleaved import FUSED, deinterleaved
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.ops import ExpertProduct
from adamk.graph.quantised import router

# Mixtral and Granite were published under other names than transformers has for them now.
_OLD_BLOCK = "block_sparse_moe"
_OLD_MATRICES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_OLD_FUSED = {".input_linear.weight": ".experts.gate_up_proj", ".output_linear.weight": ".experts.down_proj"}
_OLD_ROUTER = ".router.layer."
_FUSED_NAME = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_scale_inv)")


class _Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


T = TypeVar("T", bound=_Shaped)


def stacks_of(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Their shapes, by name."""
    stacks = ((op.weights[0], layer) for op, layer in graph.unrolled() if op.is_a(ExpertProduct))
    return {stack.in_layer(layer): stack.shape for stack, layer in stacks}


def routers_of(graph: Graph) -> dict[str, tuple[int, ...]]:
    """As `stacks_of`."""
    weight = router(graph)
    return {weight.in_layer(layer): weight.shape for layer in graph.routed_layers} if weight else {}


def stored_names(graph: Graph, mentioned: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """For a stack, the name of each expert's matrix, and for a router or its bias, its own.

    They are spelled as in `mentioned`: a checkpoint's names, or the text of its settings.
    """
    if not graph.route:
        return {}
    text = "\n".join(mentioned)
    old_block, old_router, old_matrices = _OLD_BLOCK in text, _OLD_ROUTER in text, re.search(r"\bw[123]\b", text)

    def spelled(name: str) -> str:
        name = name.replace(".router.", _OLD_ROUTER) if old_router else name
        return name.replace(".mlp.", f".{_OLD_BLOCK}.") if old_block else name

    names: dict[str, tuple[str, ...]] = {name: (spelled(name),) for name in routers_of(graph)}
    biases = (bias.in_layer(layer) for bias in graph.route.weights for layer in graph.routed_layers)
    beside_router = ".mlp.e_score_correction_bias" in text  # as in EXAONE
    names |= {name: (spelled(name.replace(".gate.", ".") if beside_router else name),) for name in biases}
    for name, (experts, _, _) in stacks_of(graph).items():
        stem, _, matrix = spelled(name).removesuffix(".weight").rpartition(".")
        matrix = _OLD_MATRICES.get(matrix, matrix) if old_matrices else matrix
        names[name] = tuple(f"{stem}.{expert}.{matrix}.weight" for expert in range(experts))
    return names


def unfused(graph: Graph, tensors: Mapping[str, T], label: str, cut: Callable[[T, int, int, int], T]) -> dict[str, T]:
    """With each fused tensor in its experts' matrices. `cut` takes a tensor, an expert, a part and their count."""
    tensors = deinterleaved(graph, tensors, label)
    found, shapes = dict(tensors), stacks_of(graph)
    for name, tensor in tensors.items() if shapes else ():
        spelled = next((name.replace(old, new) for old, new in _OLD_FUSED.items() if _OLD_BLOCK + old in name), name)
        if not (fused := _FUSED_NAME.fullmatch(spelled)):
            continue
        stem, matrix, suffix = fused.groups()
        parts = FUSED[matrix]
        experts, rows, columns = next(shape for it, shape in shapes.items() if it.endswith(f".{parts[0]}.weight"))
        shape, needed = list(tensor.shape), [experts, len(parts) * rows, columns]
        # Scales are checked against the settings once they are apart.
        if shape != needed and not (suffix and len(shape) == 3 and shape[0] == experts and shape[1] % len(parts) == 0):
            raise InputError(
                f"{label} has '{name}' in the shape {shape}, but the model needs {needed}. "
                "Use the weights and the config.json of one and the same model."
            )
        apart = {
            f"{stem}.{expert}.{part}.weight{suffix}": cut(tensor, expert, number, len(parts))
            for expert in range(experts)
            for number, part in enumerate(parts)
        }
        if not apart.keys() & found.keys():  # If they are there both ways, this one is left over, and refused.
            del found[name]
            found.update(apart)
    return found


def cut_stored(tensor: StoredTensor, expert: int, part: int, parts: int) -> StoredTensor:
    experts, rows, columns = tensor.shape
    size = tensor.size // (experts * parts)
    offset = tensor.offset + (expert * parts + part) * size
    return replace(tensor, shape=(rows // parts, columns), offset=offset, size=size)
