"""`adamk bench --registry`: the memory and the speed of a push and a pull, beside the oras CLI."""

from __future__ import annotations

import os
import re
import statistics
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from adamk.cli.terminal.output import print_json, stderr
from adamk.errors import CheckError, InputError

if TYPE_CHECKING:
    from adamk.bench.transfer.contest import Result

_GIGABYTES = 4.0
_OTHER_OPTIONS = ("words", "context", "suite", "rows", "ablation", "no_baseline", "serve", "streams", "weights")


def add_registry_bench_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("registry").add_argument
    add("--registry", action="store_true", help="push and pull through docker-registry on loopback, beside oras")
    add("--gigabytes", type=_gigabytes, metavar="N", help=f"the artifact's size (default: {_GIGABYTES:g})")
    add("--tls", action="store_true", help="with --registry: over HTTPS")


def wants_registry_bench(args: Namespace) -> bool:
    return bool(args.registry or args.gigabytes or args.tls)


def execute_registry_bench(args: Namespace) -> None:
    if not args.registry:
        raise InputError("--gigabytes and --tls belong to the registry's benchmark. Add --registry, or leave them out.")
    if any(getattr(args, name, None) for name in _OTHER_OPTIONS):
        raise InputError("--registry builds its own artifact, and runs no model. Give it only --gigabytes and --tls.")

    from adamk.bench.transfer.contest import measure

    result = measure(max(int((args.gigabytes or _GIGABYTES) * 1e9), 1), args.tls, stderr.print)
    if args.json:
        figures = {"tls": args.tls, "peak_bytes": result.peak_bytes, "speed_of_oras": result.speed}
        print_json({"registry": asdict(result) | figures})
    else:
        _print(result, args.tls)
    if result.misses:
        raise CheckError("\n".join(result.misses))


def _print(result: Result, tls: bool) -> None:
    from adamk.bench.transfer.contest import LEAST_SPEED, MOST_MEMORY_BYTES
    from adamk.cli.terminal import report

    rows = []
    for command in dict.fromkeys(run.command for run in result.runs):
        runs = result.of(command)
        walls, cpu = [run.wall_s for run in runs], statistics.median(run.cpu_s for run in runs)
        times = (f"{seconds:.1f}" for seconds in (statistics.median(walls), min(walls), max(walls), cpu))
        rows.append([command, str(len(runs)), *times, f"{max(run.peak_bytes for run in runs) / 1e6:.0f}"])
    report.heading(f"{result.artifact_bytes / 1e9:.2f} GB over {'HTTPS' if tls else 'HTTP'}, on {os.cpu_count()} cores")
    report.table(["command", "runs", "median s", "least s", "most s", "CPU s", "peak MB"], rows, left=1)
    report.field("memory", f"{result.peak_bytes / 1e6:.0f} MB; must be under {MOST_MEMORY_BYTES / 1e6:.0f}")
    report.field("pull", f"{result.speed:.2f} times as fast as oras; must be at least {LEAST_SPEED}")


def _gigabytes(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?", text) or not 0 < float(text) <= 32:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and up to 32")
    return float(text)
