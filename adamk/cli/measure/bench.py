"""`adamk bench`: a step's time beside the memory limit and the PyTorch baselines."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adamk.cli.measure.paper import add_paper_options, execute_paper
from adamk.cli.measure.plugins import add_plugin_options, execute_plugins
from adamk.cli.measure.registry import add_registry_bench_options, execute_registry_bench, wants_registry_bench
from adamk.cli.measure.served import add_served_options, execute_served, wants_served
from adamk.cli.measure.tables import named_artifact, open_device, print_line, print_table
from adamk.cli.options import add_engine_options, whole_number
from adamk.cli.terminal.output import print_json, printable, stdout

if TYPE_CHECKING:
    from adamk.bench.results import Row


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="ARTIFACT | OVERRIDE",
        help="a folder or a digest; or overrides such as +model=llama7b, built for this card with random weights",
    )
    parser.add_argument(
        "--context", type=whole_number(1), metavar="N", help="tokens in view, the decoded one included (default: 512)"
    )
    parser.add_argument("--suite", action="store_true", help="measure the published table")
    parser.add_argument(
        "--rows",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAME,...",
        help="with --suite: only these rows, such as llama7b,qwen3-8b-batch8 or '*w4a16*'",
    )
    parser.add_argument(
        "--ablation", action="store_true", help="compare the searched schedule with a fixed one, and with parts off"
    )
    parser.add_argument("--no-baseline", action="store_true", help="skip PyTorch, which takes minutes to compile")
    add_paper_options(parser)
    add_plugin_options(parser)
    add_served_options(parser)
    add_registry_bench_options(parser)
    add_engine_options(parser)


def execute(args: Namespace) -> None:
    from adamk.bench.results import raise_findings

    if args.plugins:
        return execute_plugins(args)
    if args.paper:
        return execute_paper(args)
    if wants_registry_bench(args):
        return execute_registry_bench(args)
    if wants_served(args):
        return execute_served(args)

    from adamk.bench.suite import select

    cases = select(args.rows)
    artifact = named_artifact(args)

    from adamk.bench.modes import Run
    from adamk.cli.terminal.progress import ProgressDisplay

    device, gpu = open_device(args.device)
    on_gpu = device.type == "cuda"
    rows: list[Row] = []

    def finished(row: Row) -> None:
        rows.append(row)
        print_line(_cells(row))

    try:
        with ProgressDisplay() as progress:
            run = Run(device, not args.no_baseline, progress, finished)
            if args.suite:
                run.suite(cases)
            elif args.ablation:
                run.ablation(args.words, args.weights, args.context)
            elif artifact:
                run.artifact(artifact, args.weights, args.context)
            else:
                run.overrides(args.words, args.weights, args.context)
    finally:
        if args.json:
            print_json({"gpu": gpu, "megakernel": on_gpu, "rows": [row.to_json() for row in rows]})
        elif rows:
            _print_table(gpu, rows, args.ablation)
    raise_findings(
        [fault for row in rows for fault in row.faults],
        [f"{row.name or row.model}: {failure}" for row in rows for failure in row.baseline_failures],
    )


def _cells(row: Row) -> dict[str, str]:
    return {
        "row" if row.name else "model": printable(row.name or row.model),
        "format": row.format,
        "batch": str(row.batch),
        "context": str(row.context),
        "path": row.code_path,
        "smem KiB": f"{row.smem_bytes / 1024:.0f}",
        "step ms": f"{row.step_ms:.3f}",
        "predicted ms": f"{row.predicted_ms:.3f}" if row.predicted_ms else "",
        "limit ms": f"{row.limit_ms:.3f}",
        "of limit": f"{row.share:.1%}",
        "PyTorch ms": f"{row.baseline.step_ms:.3f}" if row.baseline else "",
        "speed-up": f"{row.baseline.step_ms / row.step_ms:.2f}" if row.baseline else "",
        "error": f"{row.error:.4f}",
        "must": "" if row.must is None else f"{row.must:.0%}",
        "aim": "" if row.aim is None else f"{row.aim:.0%}",
        "met": {None: "", True: "yes", False: "NO"}[row.met],
    }


def _print_table(gpu: str, rows: Sequence[Row], ablation: bool = False) -> None:
    lines = [_cells(row) for row in rows]
    if ablation:
        searched = {row.batch: row.step_ms for row in rows if row.name == "searched"}
        for row, line in zip(rows, lines, strict=True):
            line["slower by"] = f"{row.step_ms / searched[row.batch] - 1:+.1%}" if row.batch in searched else ""
    print_table(f"Measured on {gpu}", lines, ("row", "model", "format", "path"))
    if any(row.must is not None for row in rows):
        stdout.print(
            "`must` and `aim` are for an H100, and falcon40b's for an H200. A row must also beat PyTorch: at batch 1 "
            "by 1.1 times for Llama and dense Qwen in 16 bits, and by 1.5 times in W4A16 up to 7B.",
            style="dim",
        )
