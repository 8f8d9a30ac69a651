"""`adamk bench --serve`: what a client of `adamk serve` gets, beside the kernel's step."""

from argparse import Namespace
from collections.abc import Sequence

from adamk.bench.served.cases import Figure, select
from adamk.bench.served.end_to_end import ServedRun
from adamk.cli.measure.tables import MET, named_artifact, print_table, reporting
from adamk.cli.terminal.output import printable, stdout
from adamk.errors import InputError

_MEASURES = {
    "start": "start to ready",
    "first_token": "first token",
    "per_token": "per output token",
    "token_gap": "between tokens",
    "sampled_per_token": "per sampled token",
    "schema_per_token": "per token under a schema",
    "unforced_per_token": "per token in a JSON string",
    "throughput": "throughput",
    "loaded_token_gap": "between tokens",
    "request": "whole request",
}
_DIGITS = {"s": 1, "ms": 3, "tokens/s": 0}


def execute(args: Namespace) -> None:
    if not args.serve:
        flag = "--streams" if args.streams else "--seconds"
        raise InputError(f"{flag} shapes the load on a server. Add --serve, or leave it out.")
    if args.ablation:
        raise InputError("--ablation compares kernels, and --serve measures the server. Give one of them.")
    if args.peer:
        raise InputError("--peer compares decode steps, and --serve measures the server. Give one of them.")
    if args.suite and args.streams:
        raise InputError("--suite has its own numbers of streams. Leave out --streams.")
    artifact, cases = named_artifact(args), select(args.rows)
    with reporting(args, "served", [], _cells, _print_table, "`kernel` is the time") as (device, progress, finished):
        run = ServedRun(device, not args.no_baseline, progress, finished, args.seconds)
        if args.suite:
            run.suite(cases)
        elif artifact:
            run.artifact(artifact, args.weights, args.context, args.streams)
        else:
            run.overrides(args.words, args.weights, args.context, args.streams)


def _cells(figure: Figure) -> dict[str, str]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:,.{_DIGITS[figure.unit]}f}"

    if figure.kernel is None:
        distance = ""
    elif figure.unit == "ms":
        distance = f"{(figure.median - figure.kernel) * 1e3:+,.0f} us"
    else:
        distance = f"{figure.median / figure.kernel:.1%}"
    return {
        "model": printable(figure.model),
        "measure": _MEASURES[figure.measure],
        "in": str(figure.prompt_tokens or ""),
        "out": str(figure.output_tokens or ""),
        "streams": str(figure.streams or ""),
        "unit": figure.unit,
        "median": number(figure.median),
        "p99": number(figure.p99),
        "samples": str(figure.samples),
        "kernel": number(figure.kernel),
        "against it": distance,
        "PyTorch": number(figure.baseline),
        "speed-up": f"{figure.baseline / figure.median:.2f}" if figure.baseline else "",
        "must": figure.must.text(figure.unit) if figure.must else "",
        "met": MET[figure.met],
    }


def _print_table(gpu: str, figures: Sequence[Figure]) -> None:
    lines = [_cells(figure) for figure in figures]
    print_table(f"Measured on {gpu}, from a client over HTTP", lines, ("model", "measure", "unit"))
    if any(figure.baseline for figure in figures):
        stdout.print("`PyTorch` is the server's first token, then steps of the fastest baseline.", style="dim")
    if any(figure.must for figure in figures):
        stdout.print("`must` is for an H100.", style="dim")
