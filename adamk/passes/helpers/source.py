"""What every helper kernel's source is made of, and the kernels that unpack matrices for prefill."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from adamk.artifact.helpers import UnpackArguments, Unpacker
from adamk.graph import Graph
from adamk.graph.codecs import WeightFormat
from adamk.ir.layout import LANES
from adamk.passes.codegen.symbols import block

REDUCTION_BYTES = 256
"""The shared memory of block_reduce.cuh: 8 bytes for each of 32 warps."""
_WARPS = 8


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


def struct(name: str, types: Mapping[str, str]) -> str:
    return f"struct {name} {{ {' '.join(f'{kind} {field};' for field, kind in types.items())} }};"


def generate_unpackers(graph: Graph) -> tuple[tuple[Unpacker, ...], list[Source]]:
    formats = sorted(set(graph.formats().values()), key=str)
    unpackers = tuple(Unpacker(str(form), f"unpack_{index}", _WARPS * LANES) for index, form in enumerate(formats))
    return unpackers, [_source(info, form, graph) for info, form in zip(unpackers, formats, strict=True)]


def _source(info: Unpacker, form: WeightFormat, graph: Graph) -> Source:
    arguments = ", ".join(f"args.{name}" for name in UnpackArguments._fields)
    call = f"unpack_records<{form.device_name}, {graph.dtype.capitalize()}, {_WARPS}>({arguments});"
    return kernel(info.entry, info.threads, "prefill/unpack.cuh", UnpackArguments._fields, [form.device_struct], [call])
