"""`adamk bench --serve`: what a client of `adamk serve` gets, beside the kernel's step."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adamk.cli.host.serve import seconds
from adamk.cli.measure.tables import named_artifact, open_device, print_line, print_table
from adamk.cli.options import whole_number
from adamk.cli.terminal.output import print_json, printable, stdout
from adamk.errors import InputError

if TYPE_CHECKING:
    from adamk.bench.served.cases import Figure

_MEASURES = {
    "start": "start to ready",
    "first_token": "first token",
    "per_token": "per output token",
    "token_gap": "between tokens",
    "sampled_per_token": "per sampled token",
    "throughput": "throughput",
    "loaded_token_gap": "between tokens",
    "request": "whole request",
}
_DIGITS = {"s": 1, "ms": 3, "tokens/s": 0}


def add_served_options(parser: ArgumentParser) -> None:
    parser.add_argument("--serve", action="store_true", help="start `adamk serve`, and measure it over HTTP")
    parser.add_argument(
        "--streams", type=whole_number(1), metavar="N", help="with --serve: requests at once (default: a full batch)"
    )
    parser.add_argument(
        "--seconds", type=seconds, metavar="S", help="with --serve: how long to repeat each load (default: 6; CPU: 1)"
    )


def wants_served(args: Namespace) -> bool:
    return bool(args.serve or args.streams or args.seconds is not None)


def execute_served(args: Namespace) -> None:
    if not args.serve:
        flag = "--streams" if args.streams else "--seconds"
        raise InputError(f"{flag} shapes the load on a server. Add --serve, or leave it out.")
    if args.ablation:
        raise InputError("--ablation compares kernels, and --serve measures the server. Give one of them.")
    if args.suite and args.streams:
        raise InputError("--suite has its own numbers of streams. Leave out --streams.")
    artifact = named_artifact(args)

    from adamk.bench.served import ServedRun
    from adamk.bench.served.cases import select
    from adamk.cli.terminal.progress import ProgressDisplay

    cases = select(args.rows)
    device, gpu = open_device(args.device, "`kernel` is the time")
    on_gpu = device.type == "cuda"
    figures: list[Figure] = []

    def finished(figure: Figure) -> None:
        figures.append(figure)
        print_line(_cells(figure))

    try:
        with ProgressDisplay() as progress:
            run = ServedRun(device, not args.no_baseline, progress, finished, args.seconds)
            if args.suite:
                run.suite(cases)
            elif artifact:
                run.artifact(artifact, args.weights, args.context, args.streams)
            else:
                run.overrides(args.words, args.weights, args.context, args.streams)
    finally:
        if args.json:
            print_json({"gpu": gpu, "megakernel": on_gpu, "served": [figure.to_json() for figure in figures]})
        elif figures:
            _print_table(gpu, figures)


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
        "met": {None: "", True: "yes", False: "NO"}[figure.met],
    }


def _print_table(gpu: str, figures: Sequence[Figure]) -> None:
    lines = [_cells(figure) for figure in figures]
    print_table(f"Measured on {gpu}, from a client over HTTP", lines, ("model", "measure", "unit"))
    if any(figure.baseline for figure in figures):
        stdout.print("`PyTorch` is the server's first token, then steps of the fastest baseline.", style="dim")
    if any(figure.must for figure in figures):
        stdout.print("`must` is for an H100.", style="dim")
