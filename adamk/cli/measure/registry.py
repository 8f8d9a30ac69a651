"""`adamk bench --registry`: the memory and the speed of a push and a pull, beside the oras CLI."""

import os
import statistics
from argparse import Namespace
from dataclasses import asdict

from adamk.bench.transfer.contest import LEAST_SPEED, MOST_MEMORY_BYTES, Result, measure
from adamk.cli.measure.bench import GIGABYTES, given
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json, stderr
from adamk.errors import CheckError, InputError

_OTHER_OPTIONS = ("words", "context", "suite", "rows", "ablation", "no_baseline", "serve", "streams", "weights")


def execute(args: Namespace) -> None:
    if not args.registry:
        raise InputError("--gigabytes and --tls belong to the registry's benchmark. Add --registry, or leave them out.")
    if given(args, "seconds", "peer", *_OTHER_OPTIONS):
        raise InputError("--registry builds its own artifact, and runs no model. Give it only --gigabytes and --tls.")

    result = measure(max(int((args.gigabytes or GIGABYTES) * 1e9), 1), args.tls, stderr.print)
    if args.json:
        figures = {"tls": args.tls, "peak_bytes": result.peak_bytes, "speed_of_oras": result.speed}
        print_json({"registry": asdict(result) | figures})
    else:
        _print(result, args.tls)
    if result.misses:
        raise CheckError("\n".join(result.misses))


def _print(result: Result, tls: bool) -> None:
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
