"""`adamk bench --paper`: the paper's experiment, beside PyTorch."""

from argparse import Namespace

from adamk.bench.paper.experiment import run_paper
from adamk.bench.paper.requests import OUTPUT_TOKENS, PROMPT_TOKENS, Result
from adamk.bench.results import raise_findings
from adamk.cli.host.engines import ENGINES
from adamk.cli.measure.bench import given
from adamk.cli.measure.tables import is_override, peer_cells, print_table, reporting
from adamk.cli.terminal.output import printable
from adamk.errors import InputError

_OTHERS = ("suite", "rows", "ablation", "context", "serve", "streams", "seconds", "registry", "gigabytes", "tls")


def execute(args: Namespace) -> None:
    if others := given(args, *_OTHERS):
        raise InputError(f"--paper has its own requests, and does not go with --{others[0]}. Give one of them.")
    if not all(map(is_override, args.words)) or args.weights not in (None, "random"):
        raise InputError("--paper builds its own artifacts, with random weights. Give it only overrides, or nothing.")
    if args.peer:
        ENGINES[args.peer].require_installed()

    results: list[Result] = []
    with reporting(args, "paper", results, _cells, _print_table) as (device, progress, finished):
        run_paper(args.words, device, not args.no_baseline, args.peer, progress, finished)
    raise_findings(
        [fault for result in results for fault in result.faults],
        [f"{each.model}, batch {each.batch}: {failure}" for each in results for failure in each.baseline_failures],
        [f"{each.model}: {failure}" for each in results for failure in each.peer_failures],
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
    return cells | peer_cells(result, result.request_ms) | {"error": f"{result.error:.4f}"}


def _print_table(gpu: str, results: list[Result]) -> None:
    title = f"Measured on {gpu}: {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out, prefill included"
    print_table(title, [_cells(result) for result in results], ("model", "format"))
