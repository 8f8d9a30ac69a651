"""A kernel for each of a graph's packed formats, which unpacks a matrix for prefill's products."""

from adamk.artifact.formats import WeightFormat
from adamk.artifact.graph import Graph
from adamk.artifact.helpers import UnpackArguments, Unpacker
from adamk.ir.layout import LANES
from adamk.passes.codegen.formats import format_name, format_struct
from adamk.passes.helpers.source import Source, kernel

_WARPS = 8


def generate_unpackers(graph: Graph) -> tuple[tuple[Unpacker, ...], list[Source]]:
    formats = sorted(set(graph.formats().values()), key=str)
    unpackers = tuple(Unpacker(str(form), f"unpack_{index}", _WARPS * LANES) for index, form in enumerate(formats))
    return unpackers, [_source(info, form, graph) for info, form in zip(unpackers, formats, strict=True)]


def _source(info: Unpacker, form: WeightFormat, graph: Graph) -> Source:
    arguments = ", ".join(f"args.{name}" for name in UnpackArguments._fields)
    call = f"unpack_records<{format_name(form)}, {graph.dtype.capitalize()}, {_WARPS}>({arguments});"
    return kernel(info.entry, info.threads, "unpack.cuh", UnpackArguments._fields, [format_struct(form)], [call])
