"""`adamk bench --paper`: the paper's experiment, beside PyTorch."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from adamk.cli.measure.tables import is_override, open_device, print_line, print_table
from adamk.cli.terminal.output import print_json, printable
from adamk.errors import InputError

if TYPE_CHECKING:
    from adamk.bench.paper.requests import Result

_OTHERS = ("suite", "rows", "ablation", "context", "serve", "streams", "seconds", "registry", "gigabytes", "tls")


def add_paper_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--paper", action="store_true", help="time requests of 64 tokens in and 12 out, in W4A16 at batch 1 to 16"
    )


def execute_paper(args: Namespace) -> None:
    from adamk.bench.results import raise_findings

    if others := [name for name in _OTHERS if getattr(args, name) not in (None, False, [])]:
        raise InputError(f"--paper has its own requests, and does not go with --{others[0]}. Give one of them.")
    if not all(map(is_override, args.words)) or args.weights not in (None, "random"):
        raise InputError("--paper builds its own artifacts, with random weights. Give it only overrides, or nothing.")

    from adamk.bench.paper.experiment import run_paper
    from adamk.bench.paper.requests import OUTPUT_TOKENS, PROMPT_TOKENS
    from adamk.cli.terminal.progress import ProgressDisplay

    device, gpu = open_device(args.device)
    on_gpu = device.type == "cuda"
    results: list[Result] = []

    def finished(result: Result) -> None:
        results.append(result)
        print_line(_cells(result))

    try:
        with ProgressDisplay() as progress:
            run_paper(args.words, device, not args.no_baseline, progress, finished)
    finally:
        if args.json:
            print_json({"gpu": gpu, "megakernel": on_gpu, "paper": [result.to_json() for result in results]})
        elif results:
            title = f"Measured on {gpu}: {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out, prefill included"
            print_table(title, [_cells(result) for result in results], ("model", "format"))
    raise_findings(
        [fault for result in results for fault in result.faults],
        [f"{each.model}, batch {each.batch}: {failure}" for each in results for failure in each.baseline_failures],
    )


def _cells(result: Result) -> dict[str, str]:
    cells = {
        "model": printable(result.model),
        "format": result.format,
        "batch": str(result.batch),
        "first token ms": f"{result.first_token_ms:.2f}",
        "request ms": f"{result.request_ms:.2f}",
        "tokens/s": f"{result.tokens_per_s:,.0f}",
    }
    for label, alike in (("packed", True), ("16-bit", False)):
        found = [each.request_ms for each in result.baselines if (each.format in ("bf16", "fp16")) != alike]
        cells[f"PyTorch {label} ms"] = f"{found[0]:.2f}" if found else ""
        cells[f"over {label}"] = f"{found[0] / result.request_ms:.2f}" if found else ""
    return cells | {"error": f"{result.error:.4f}"}
