"""Plans and artifacts as text for a person. Every time is labelled as a limit or a prediction."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Latency, Plan, Variant
from adamk.cli.host.engines import ENGINES, serve_commands
from adamk.cli.terminal.output import printable, stdout, wrapped
from adamk.ir.layout import MEASURED_ROWS
from adamk.spec import Deployment
from adamk.view import wording
from adamk.view.wording import count, milliseconds, size

_LABEL_WIDTH = 9
"""Leaves room for a digest in 80 columns."""


def heading(text: str) -> None:
    stdout.print(Text(printable(text), "bold"), soft_wrap=True)


def section(text: str) -> None:
    stdout.print()
    heading(text)


def field(label: str, *paragraphs: str, style: str = "") -> None:
    verbatim(label, (line for text in paragraphs for line in wrapped(text, stdout.width - _LABEL_WIDTH)), style)


def verbatim(label: str, lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        stdout.print(Text.assemble((label.ljust(_LABEL_WIDTH), "cyan"), (printable(line), style)), soft_wrap=True)
        label = ""


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0) -> None:
    """The first `left` columns hold text, the rest numbers."""
    grid = Table(box=None, pad_edge=False, header_style="cyan")
    for index, column in enumerate(columns):
        grid.add_column(column, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    stdout.print(grid)


def title(deployment: Deployment, word: str = "for") -> str:
    gpu = deployment.gpu
    cards = gpu.product if gpu.count == 1 else f"{gpu.count} x {gpu.product}"
    return f"{deployment.name} version {deployment.version} {word} {cards}"


def settings(choices: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in choices.items())


def short_path(path: Path) -> str:
    """Relative where that is shorter, and quoted for a shell."""
    return shlex.quote(_short(path))


def command(purpose: str, text: str) -> None:
    stdout.print(f"# {printable(purpose)}", style="dim", soft_wrap=True)
    stdout.print(printable(text), soft_wrap=True)


def print_engine_commands(artifact: Artifact) -> None:
    for engine, text in serve_commands(artifact, _short).items():
        command(f"serve it with {ENGINES[engine].title}, as `adamk serve --engine {engine}` does", text)


def print_identity(artifact: Artifact) -> None:
    verbatim("folder", [short_path(artifact.path)])
    verbatim("digest", [artifact.digest])


def print_verdict(plan: Plan) -> None:
    """In brief: what it rests on, its reasons, and what would pass."""
    memory = plan.memory
    copies = f", with {size(memory.packed_bytes)} of losslessly packed copies" * bool(memory.packed_bytes)
    field("memory", _needs(plan) + copies)
    _print_judgement(plan, wrap=False)


def print_engines(plan: Plan) -> None:
    memory = plan.memory
    if plan.plugins_decline:
        field("engines", f"vLLM and TensorRT-LLM decline it: it has {' and '.join(plan.plugins_decline)}")
    elif plan.plugin_engines and plan.engine_bytes:
        titles = " and ".join(ENGINES[engine].title for engine in plan.plugin_engines)
        second = f", with a second copy of {size(memory.plugin_bytes)} of the weights" * bool(memory.plugin_bytes)
        lines = [f"{titles} can run it in {size(plan.engine_bytes)}{second}"]
        lines += [f"{it.title} declines it" for name, it in ENGINES.items() if name not in plan.plugin_engines]
        if plan.engine_packed_bytes:
            lines.append(f"a plugin has room for the losslessly packed copies too, {size(memory.packed_bytes)} more")
        elif plan.engine_packed_bytes == 0:
            lines.append("a plugin has no room for the losslessly packed copies, and runs the plain kernels")
        field("engines", *lines)


def print_plan(plan: Plan) -> None:
    """In full."""
    model, memory = plan.model, plan.memory
    active = f", {count(model.active_parameters)} of them active" if model.active_parameters else ""
    field("model", f"{model.name}: {count(model.parameters)} parameters in {model.dtype}{active}")
    packed = (f"{number} {'matrix' if number == 1 else 'matrices'} in {form}" for form, number in model.formats.items())
    if model.formats:
        field("packed", ", ".join(packed))
    if model.packing == "lossless":
        field("lossless", *_packing_lines(plan))
    resident = f" resident ({size(memory.active_bytes)} active for a token)" if memory.active_bytes else ""
    field(
        "memory",
        _needs(plan),
        f"weights {size(memory.weight_bytes)}{resident}, KV cache {size(memory.cache_bytes)}, "
        f"working {size(memory.working_bytes)}",
    )
    if memory.state_bytes:
        field("", f"recurrent state {size(memory.state_bytes)}")
    if memory.packed_bytes:
        field("", f"losslessly packed copies {size(memory.packed_bytes)}, beside the weights that prefill reads")
    if memory.unpacked_bytes:
        field("", f"where it is free, {size(memory.unpacked_bytes)} more for the 16-bit copies that prefill reads")
    if memory.draft_bytes:
        field("", f"the draft's weights and KV cache {size(memory.draft_bytes)}")
    _print_chains(plan)
    print_engines(plan)
    stdout.print()
    _print_variants(plan)
    if memory.active_bytes and plan.variants[-1].batch > 1:
        stdout.print("The limits are for rows that all choose the same experts.")
    stdout.print()
    _print_judgement(plan, wrap=True)


def variant_name(plan: Plan, variant: Variant) -> str:
    return f"batch {variant.batch}, context {wording.contexts(plan, variant)}"


def _short(path: Path) -> str:
    here = Path.cwd()
    text = str(path.relative_to(here) if path.is_relative_to(here) else path)
    return os.path.join(".", text) if text.startswith("-") else text


def _needs(plan: Plan) -> str:
    each = f" on each of {plan.gpus} cards" * (plan.gpus > 1)
    return f"needs {size(plan.memory.needed_bytes)} of {size(plan.memory.available_bytes)}{each}"


def _print_chains(plan: Plan) -> None:
    if chains := plan.chains:
        built = f"a kernel of {chains.rows} rows takes short prompts and forced tokens, in a predicted "
        lacking = f"no kernel for short prompts and forced tokens: {chains.reason}"
        field("chains", lacking if chains.reason else built + milliseconds(chains.chain_ms))


def _print_judgement(plan: Plan, wrap: bool) -> None:
    """Unless they `wrap`, the sentences take a line each, from which overrides can be copied."""
    cards = "this card" if plan.gpus == 1 else "several cards"
    if not plan.calibrated and plan.variants[-1].batch > MEASURED_ROWS:
        cards += f" for {plan.variants[-1].batch} rows"
    basis = f"Steps are {'calibrated' if plan.calibrated else 'not calibrated'} on {cards}."
    if latency := plan.latency:
        _print_latency(latency)
        basis += f" {wording.PREFILL_NOTES[latency.prefill_basis]}"
        if latency.tpot.served_ms is not None:
            basis += f" Times in traffic have a margin of {latency.margin:.0%}."
    field("basis", basis)
    field("verdict", wording.VERDICTS[plan.verdict], style="green" if plan.verdict in ("no-slo", "meets") else "red")
    if wrap:
        field("", *plan.reasons, *plan.advice)
    else:
        verbatim("", (*plan.reasons, *plan.advice))
    if plan.capacity:
        field("replicas", wording.replicas(plan.capacity))


def _packing_lines(plan: Plan) -> list[str]:
    """For the longest contexts of each batch size."""
    lines = []
    for batch, variant in {variant.batch: variant for variant in plan.variants}.items():
        if stages := [name.removesuffix(".lossless") for name in variant.choices if name.endswith(".lossless")]:
            lines.append(f"batch {batch} packs {', '.join(stages)}")
        if variant.plain_ms:
            lines.append(f"unpacked, it is predicted at {milliseconds(variant.plain_ms)}")
    return lines


def _print_variants(plan: Plan) -> None:
    columns = ("\nbatch", "\ncontext", "a token:\nlimit", "a token:\npredicted", "shared\nmemory")
    rows = (
        (
            str(variant.batch),
            wording.contexts(plan, variant),
            milliseconds(variant.limit_ms),
            milliseconds(variant.predicted_ms),
            size(variant.smem_bytes),
            size(variant.smem_peaks.without_either),
            f"{wording.smem_saving(variant):.0%}",
        )
        for variant in plan.variants
    )
    table((*columns, "with no K-split\nand no reuse", "\nsaved"), rows)


def _print_latency(latency: Latency) -> None:
    served = latency.tpot.served_ms is not None
    rows = (
        (
            wording.TIMES[key],
            milliseconds(time.limit_ms),
            milliseconds(time.predicted_ms),
            *[milliseconds(latency.needed_ms(time))] * served,
            "none" if time.slo_ms is None else f"{time.slo_ms:g} ms",
        )
        for key, time in latency.times.items()
    )
    field("judged", f"{wording.conditions(latency, 'request_ms')}, at {wording.conditions(latency, 'tpot_ms')}")
    table(("time for", "limit", "predicted", *["in traffic"] * served, "SLO"), rows, left=1)
