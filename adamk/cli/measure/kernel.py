"""`adamk bench` without a mode's flag: a step's time beside the memory limit, the PyTorch baselines and a peer."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from adamk.bench.modes import Run
from adamk.bench.results import Row, raise_findings
from adamk.bench.suite import select
from adamk.cli.host.engines import ENGINES
from adamk.cli.measure.tables import MET, named_artifact, peer_cells, print_table, reporting
from adamk.cli.terminal.output import printable, stdout
from adamk.errors import InputError


def execute(args: Namespace) -> None:
    if args.peer:
        if args.ablation:
            raise InputError("--ablation compares adamk's own kernels, and --peer another engine. Give one of them.")
        ENGINES[args.peer].require_installed()
    cases, artifact = select(args.rows), named_artifact(args)
    rows: list[Row] = []
    print_all = partial(_print_table, ablation=args.ablation)
    with reporting(args, "rows", rows, _cells, print_all) as (device, progress, finished):
        run = Run(device, not args.no_baseline, progress, finished, args.peer)
        if args.suite:
            run.suite(cases)
        elif args.ablation:
            run.ablation(args.words, args.weights, args.context)
        elif artifact:
            run.artifact(artifact, args.weights, args.context)
        else:
            run.overrides(args.words, args.weights, args.context)
    raise_findings(
        [fault for row in rows for fault in row.faults],
        [f"{row.name or row.model}: {failure}" for row in rows for failure in row.baseline_failures],
        [f"{row.name or row.model}: {failure}" for row in rows for failure in row.peer_failures],
    )


def _cells(row: Row) -> dict[str, str]:
    return {
        "row" if row.name else "model": printable(row.name or row.model),
        "format": row.format,
        "packing": "" if row.packing == "none" else row.packing,
        "batch": str(row.batch),
        "tree": str(row.tree_rows or ""),
        "context": str(row.context),
        "path": row.code_path,
        "smem KiB": f"{row.smem_bytes / 1024:.0f}",
        "step ms": f"{row.step_ms:.3f}",
        "predicted ms": f"{row.predicted_ms:.3f}" if row.predicted_ms else "",
        "limit ms": f"{row.limit_ms:.3f}",
        "of limit": f"{row.share:.1%}",
        "PyTorch ms": f"{row.baseline.step_ms:.3f}" if row.baseline else "",
        "speed-up": f"{row.baseline.step_ms / row.step_ms:.2f}" if row.baseline else "",
        **peer_cells(row, row.step_ms, digits=3),
        "error": f"{row.error:.4f}",
        "must": "" if row.must is None else f"{row.must:.0%}",
        "aim": "" if row.aim is None else f"{row.aim:.0%}",
        "met": MET[row.met],
    }


def _print_table(gpu: str, rows: Sequence[Row], ablation: bool = False) -> None:
    lines = [_cells(row) for row in rows]
    if ablation:
        searched = {row.shape: row.step_ms for row in rows if row.name == "searched"}
        for row, line in zip(rows, lines, strict=True):
            line["slower by"] = f"{row.step_ms / searched[row.shape] - 1:+.1%}" if row.shape in searched else ""
    print_table(f"Measured on {gpu}", lines, ("row", "model", "format", "packing", "path"))
    if any(row.must is not None for row in rows):
        stdout.print(
            "`must` and `aim` are for an H100, and falcon40b's for an H200. A row must also beat PyTorch: at batch 1 "
            "by 1.1 times for Llama and dense Qwen in 16 bits, and by 1.5 times in W4A16 up to 7B.",
            style="dim",
        )
    if any(row.peers for row in rows):
        stdout.print(
            "vLLM's step includes its scheduling and sampling, on dummy weights. A tree is set against a batch of as "
            "many rows.",
            style="dim",
        )
