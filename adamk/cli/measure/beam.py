"""`adamk bench --beam`: whole beam searches of a catalogue."""

from argparse import Namespace

from adamk.bench.beam import ITEM_TOKENS, ITEMS, SearchTime, deployments_of, run_searches
from adamk.bench.results import raise_findings
from adamk.cli.host.engines import ENGINES
from adamk.cli.measure.bench import given
from adamk.cli.measure.tables import is_override, peer_cells, print_table, reporting
from adamk.cli.terminal.output import printable
from adamk.errors import InputError

_OTHERS = (
    "suite", "rows", "ablation", "paper", "plugins", "serve", "streams", "seconds", "registry", "gigabytes",
    "tls",
)  # fmt: skip


def execute(args: Namespace) -> None:
    if not args.beam:
        raise InputError("--items sizes the catalogue of --beam. Add --beam, or leave it out.")
    if others := given(args, *_OTHERS):
        raise InputError(f"--beam has its own requests, and does not go with --{others[0]}. Give one of them.")
    if not all(map(is_override, args.words)) or args.weights not in (None, "random"):
        raise InputError("--beam builds its own artifacts, with random weights. Give it only overrides, or nothing.")
    if args.peer:
        ENGINES[args.peer].require_installed()

    results: list[SearchTime] = []
    with reporting(args, "beam", results, _cells, _print_table) as (device, progress, finished):
        lines = deployments_of(args.words, args.context, device)
        run_searches(lines, args.items or ITEMS, device, args.peer, progress, finished)
    faults = [fault for result in results for fault in result.faults]
    raise_findings(faults, [], [failure for result in results for failure in result.peer_failures])


def _cells(result: SearchTime) -> dict[str, str]:
    return {
        "model": printable(result.model),
        "format": result.format,
        "width": str(result.width),
        "prompt": f"{result.prompt_tokens:,}",
        "items": f"{result.items:,}",
        "steps": str(result.steps),
        "request ms": f"{result.request_ms:.2f}",
        **peer_cells(result, result.request_ms),
        "error": f"{result.error:.4f}",
    }


def _print_table(gpu: str, results: list[SearchTime]) -> None:
    title = f"Measured on {gpu}: beam searches over items of {ITEM_TOKENS} tokens, prefill included"
    print_table(title, [_cells(result) for result in results], ("model", "format"))
