"""What every helper kernel's source is made of, and prefill's kernels for quantised matrices and experts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from adamk.artifact.helpers import (
    ExpertArguments,
    ExpertKernel,
    Launch,
    PackedProduct,
    ProductArguments,
    UnpackArguments,
    Unpacker,
)
from adamk.graph import Graph
from adamk.graph.codecs import SLAB_ROWS, WeightFormat
from adamk.graph.ops import ExpertProduct
from adamk.ir.layout import LANES
from adamk.passes.codegen.symbols import block
from adamk.scheduling.prefill_routes import EXPERT_TOKENS, FEW_TOKENS

REDUCTION_BYTES = 256
"""The shared memory of block_reduce.cuh: 8 bytes for each of 32 warps."""
_WARPS, _EXPERT_WARPS, _SLABS = 8, 4, 4
_SUMS_PADDING = 4
"""It spreads a store of sums over the banks of shared memory."""


@dataclass(frozen=True)
class Source:
    header: str
    lines: Sequence[str]


def kernel(
    entry: str, threads: int, header: str, arguments: Iterable[str], declarations: Sequence[str], body: Sequence[str]
) -> Source:
    """In a namespace of its own, as `KERNEL` takes whichever `Args` is in scope."""
    inside = [
        struct("Args", dict.fromkeys(arguments, "u64")),
        *declarations,
        *block(f"KERNEL({entry}, {threads})", body),
    ]
    return Source(header, [f"namespace in_{entry} {{", *inside, f"}}  // namespace in_{entry}"])


def arguments_of(launch: Launch) -> list[str]:
    kinds = {"input": launch.inputs, "weight": launch.weights, "output": launch.outputs}
    return [*(f"{kind}{index}" for kind, names in kinds.items() for index in range(len(names))), *launch.context]


def struct(name: str, types: Mapping[str, str]) -> str:
    return f"struct {name} {{ {' '.join(f'{kind} {field};' for field, kind in types.items())} }};"


def generate_unpackers(graph: Graph) -> tuple[tuple[Unpacker, ...], list[Source]]:
    unpackers, sources, rows = [], list[Source](), _SLABS * SLAB_ROWS
    for index, form in enumerate(sorted(set(graph.formats().values()), key=str)):
        products = tuple(
            PackedProduct(f"multiply_{index}_by_{tokens}", tokens, rows, _WARPS * tokens * (rows + _SUMS_PADDING) * 4)
            for tokens in FEW_TOKENS
        )
        unpackers.append(info := Unpacker(str(form), f"unpack_{index}", _WARPS * LANES, products))
        sources += _sources(info, form, graph)
    return tuple(unpackers), sources


def generate_experts(graph: Graph) -> tuple[tuple[ExpertKernel, ...], list[Source]]:
    stacks = (op.weights[0].in_layer(layer) for op, layer in graph.layer_ops() if op.is_a(ExpertProduct))
    kernels, sources, kind, (few, many) = [], [], graph.dtype.capitalize(), EXPERT_TOKENS
    for index, form in enumerate(sorted(set(map(graph.formats().get, stacks)), key=str)):
        threads, rows = _EXPERT_WARPS * LANES, _EXPERT_WARPS * _SLABS * SLAB_ROWS
        kernels.append(info := ExpertKernel(str(form) if form else None, f"experts_{index}", threads, rows))
        slab = f"PackedSlab<{form.device_name}, {kind}>" if form else "PlainSlab"
        call = f"multiply_experts<{slab}, {kind}, {_EXPERT_WARPS}, {_SLABS}, {few}, {many}>(args);"
        header, declarations = "prefill/expert_rows.cuh", [form.device_struct] if form else []
        sources.append(kernel(info.entry, threads, header, ExpertArguments._fields, declarations, [call]))
    return tuple(kernels), sources


def _sources(info: Unpacker, form: WeightFormat, graph: Graph) -> Iterator[Source]:
    arguments = ", ".join(f"args.{name}" for name in UnpackArguments._fields)
    types, declarations = f"{form.device_name}, {graph.dtype.capitalize()}, {_WARPS}", [form.device_struct]
    call = f"unpack_records<{types}>({arguments});"
    yield kernel(info.entry, info.threads, "prefill/unpack.cuh", UnpackArguments._fields, declarations, [call])
    for product in info.products:
        call = f"multiply_records<{types}, {_SLABS}, {product.tokens}, {product.block_rows + _SUMS_PADDING}>(args);"
        header = "prefill/few_tokens.cuh"
        yield kernel(product.entry, info.threads, header, ProductArguments._fields, declarations, [call])
