"""What a phase's generator gives, and the pieces that several of them use."""

from collections.abc import Callable
from dataclasses import dataclass

from adamk.graph import Op
from adamk.graph.codecs import WeightFormat
from adamk.ir.layout import Tiling
from adamk.ir.stages import Epilogue
from adamk.passes.codegen.symbols import Symbols, constants, real, region_constants, type_name

CONSUMER = "Consumer<K>& c"
EITHER_ROLE = "template <class Role> static DEV u64"


@dataclass(frozen=True)
class PhaseCode:
    members: list[str]
    consume: str
    """The function that the consumer warps call."""
    load: str | None = None
    """The function that the loader warps call."""
    rarer: tuple[list[str], ...] = ()
    """Where layers differ in format: for each but the commonest, the members that replace some of the struct's."""
    selector: str = ""
    """Gives the layer's place among those, counting from 1, or 0."""


def epilogue_lines(
    epilogue: Epilogue,
    known: dict[str, str],
    symbols: Symbols,
    peeked: Callable[[int], str],
    special: Callable[[Op, str], str | None] = lambda op, operand: None,
) -> list[str]:
    """`known` has an expression for each value that the thread has worked out.

    `special` gives one for an op that is not in elementwise.cuh, from the name of its input.
    """
    lines: list[str] = []
    names: dict[str, str] = {}

    def define(value: str, expression: str) -> None:
        names[value] = f"v{len(names)}"
        lines.append(f"float {names[value]} = {expression};")

    for value, expression in known.items():
        define(value, expression)
    for i, link in enumerate(epilogue.inputs):
        define(link.value, f"{symbols.channel(link)}.settle(c, {peeked(i)}, row, column)")
    for op in epilogue.ops:
        symbols.headers.add("ops/elementwise.cuh")
        arguments = [*(names[name] for name in op.inputs), *map(real, op.attrs.values())]
        define(op.output, special(op, arguments[0]) or f"op_{op.kind}({', '.join(arguments)})")
    lines += [f"if (mine) {symbols.channel(out)}.publish(row, column, {names[out.value]});" for out in epilogue.outputs]
    if epilogue.logits:
        offer = "share_logit" if epilogue.op("all_gather") else "offer_logit"
        lines.append(f"{offer}(c, row, column, mine, {names[epilogue.logits]});")
    return lines


def paging(name: str, contents: str, tiling: Tiling, symbols: Symbols, workspace: int) -> list[str]:
    return [
        region_constants({region.name: workspace + region.offset for region in tiling.regions}),
        constants(
            LOAD_SITE=symbols.site(f"a free frame for {name}"),
            FRAME_SITE=symbols.site(f"a frame of {contents} for {name}"),
        ),
    ]


def format_name(form: WeightFormat) -> str:
    return type_name(str(form), "")


def format_struct(form: WeightFormat) -> str:
    """SCALES and ZEROS are offsets in a record. ZEROS is 0 where there are none."""
    fields = constants(
        BITS=form.bits,
        FLOATING=form.codes == "fp8",
        SCALE_COLUMNS=form.scale_columns,
        SCALE_BYTES=form.bytes_per_scale,
        SCALES=form.code_bytes,
        ZEROS=form.zero_bytes and form.code_bytes + form.scale_bytes,
        RECORD_BYTES=form.record_bytes,
    )
    scale = "" if form.scale_type == "fp32" else f"using Scale = {form.scale_type.capitalize()}; "
    return f"struct {format_name(form)} {{ {scale}{fields} }};"
