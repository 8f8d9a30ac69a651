"""What a phase's generator gives, and the pieces that several of them use."""

from collections.abc import Callable
from dataclasses import dataclass

from adamk.graph import CARRIED, Op
from adamk.graph.ops import Elementwise
from adamk.ir.layout import Tiling
from adamk.ir.stages import Epilogue, Link
from adamk.passes.codegen.symbols import Symbols, constants, region_constants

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
    special: Callable[[Op, str], str] | None = None,
) -> list[str]:
    """`known` has an expression for each value that the thread has worked out.

    `special` gives one for an op that is not elementwise, from the name of its input.
    """
    lines: list[str] = []
    names: dict[str, str] = {}

    def define(value: str, expression: str) -> None:
        names[value] = f"v{len(names)}"
        lines.append(f"float {names[value]} = {expression};")

    for value, expression in known.items():
        define(value, expression)
    for i, link in enumerate(epilogue.inputs):
        define(link.value, f"{symbols.channel(link)}.settle(c, {peeked(i)}, row, {side_column(link)})")
    for op in epilogue.ops:
        symbols.headers.add("ops/elementwise.cuh")
        inputs = [names[name] for name in op.inputs]
        if op.is_a(Elementwise):
            define(op.output, f"op_{op.kind}({', '.join([*inputs, *op.definition.device_arguments(op, symbols)])})")
        else:
            assert special
            define(op.output, special(op, inputs[0]))
    lines += [f"if (mine) {symbols.channel(out)}.publish(row, column, {names[out.value]});" for out in epilogue.outputs]
    for out in epilogue.outputs:
        if symbols.taps and out.buffer == CARRIED:
            lines.append(f"if (mine) {symbols.keep_tap(out, names[out.value])};")
    if epilogue.logits:
        offer = "share_logit" if epilogue.op("all_gather") else "offer_logit"
        lines.append(f"{offer}(c, row, column, mine, {names[epilogue.logits]});")
    return lines


def side_column(link: Link) -> str:
    """Of an epilogue's input. All columns read one that has only one."""
    return "column" if link.width > 1 else "0"


def paging(name: str, contents: str, tiling: Tiling, symbols: Symbols, workspace: int) -> list[str]:
    return [
        region_constants({region.name: workspace + region.offset for region in tiling.regions}),
        constants(
            LOAD_SITE=symbols.site(f"a free frame for {name}"),
            FRAME_SITE=symbols.site(f"a frame of {contents} for {name}"),
        ),
    ]
