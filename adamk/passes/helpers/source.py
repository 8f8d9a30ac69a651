"""What every helper kernel's source is made of, and prefill's kernels for quantised matrices and experts."""

import itertools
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
from adamk.graph.codecs import ELEMENT_BYTES, RECORD_COLUMNS, SLAB_ROWS, WeightFormat
from adamk.graph.ops import ExpertProduct
from adamk.ir.layout import LANES
from adamk.passes.codegen.symbols import block
from adamk.scheduling.prefill_routes import EXPERT_TILES, FEW_TOKENS, MATRIX_TILE

REDUCTION_BYTES = 256
"""The shared memory of block_reduce.cuh: 8 bytes for each of 32 warps."""
_WARPS, _SLABS = 8, 4
_EXPERT_SIZES = 4
_TILE_PITCH = RECORD_COLUMNS * ELEMENT_BYTES + 64
"""As in expert_rows.cuh."""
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
    shapes = graph.tensors()
    dense = {form for name, form in graph.formats().items() if len(shapes[name]) == 2}
    for index, form in enumerate(sorted(set(graph.formats().values()), key=str)):
        products = tuple(
            PackedProduct(f"multiply_{index}_by_{tokens}", tokens, rows, _WARPS * tokens * (rows + _SUMS_PADDING) * 4)
            for tokens in FEW_TOKENS
        )
        tiled = None
        if form in dense:
            tiled, source = _tiled(f"multiply_{index}_by_tiles", form, graph, *MATRIX_TILE, sizes=1)
            sources.append(source)
        unpackers.append(info := Unpacker(str(form), f"unpack_{index}", _WARPS * LANES, products, tiled))
        sources += _sources(info, form, graph)
    return tuple(unpackers), sources


def generate_experts(graph: Graph) -> tuple[tuple[ExpertKernel, ...], list[Source]]:
    stacks = (op.weights[0].in_layer(layer) for op, layer in graph.layer_ops() if op.is_a(ExpertProduct))
    shapes = itertools.product(sorted(set(map(graph.formats().get, stacks)), key=str), EXPERT_TILES)
    made = [_tiled(f"experts_{at}", form, graph, *tile, _EXPERT_SIZES) for at, (form, tile) in enumerate(shapes)]
    return tuple(info for info, _ in made), [source for _, source in made]


def _tiled(
    entry: str, form: WeightFormat | None, graph: Graph, tokens: int, warps: int, sizes: int
) -> tuple[ExpertKernel, Source]:
    """It has code for so many `sizes` of a tile, in even steps."""
    kind, threads = graph.dtype.capitalize(), warps * LANES
    shape = threads, warps * _SLABS * SLAB_ROWS, tokens, 2 * tokens * _TILE_PITCH + threads * 16
    slab = f"PackedSlab<{form.device_name}, {kind}>" if form else "PlainSlab"
    call = f"multiply_experts<{slab}, {kind}, {warps}, {_SLABS}, {tokens}, {tokens // 8 // sizes}>(args);"
    declarations = [form.device_struct] if form else []
    source = kernel(entry, threads, "prefill/expert_rows.cuh", ExpertArguments._fields, declarations, [call])
    return ExpertKernel(str(form) if form else None, entry, *shape), source


def _sources(info: Unpacker, form: WeightFormat, graph: Graph) -> Iterator[Source]:
    arguments = ", ".join(f"args.{name}" for name in UnpackArguments._fields)
    types, declarations = f"{form.device_name}, {graph.dtype.capitalize()}, {_WARPS}", [form.device_struct]
    call = f"unpack_records<{types}>({arguments});"
    yield kernel(info.entry, info.threads, "prefill/unpack.cuh", UnpackArguments._fields, declarations, [call])
    for product in info.products:
        call = f"multiply_records<{types}, {_SLABS}, {product.tokens}, {product.block_rows + _SUMS_PADDING}>(args);"
        header = "prefill/few_tokens.cuh"
        yield kernel(product.entry, info.threads, header, ProductArguments._fields, declarations, [call])
