"""`adamk bench --first-token`: how long a lone prompt waits, beside eager transformers and a peer."""

from argparse import Namespace

from adamk.bench.first_token import FirstToken, deployment_of, run_first_tokens
from adamk.bench.results import raise_findings
from adamk.cli.host.engines import ENGINES
from adamk.cli.measure.bench import given
from adamk.cli.measure.tables import is_override, print_table, reporting
from adamk.cli.terminal.output import printable
from adamk.errors import InputError

_OTHERS = (
    "suite", "rows", "ablation", "beam", "items", "paper", "plugins", "serve", "streams", "seconds", "registry",
    "gigabytes", "tls",
)  # fmt: skip


def execute(args: Namespace) -> None:
    if others := given(args, *_OTHERS):
        raise InputError(f"--first-token has its own requests, and does not go with --{others[0]}. Give one of them.")
    if not all(map(is_override, args.words)) or args.weights not in (None, "random"):
        raise InputError(
            "--first-token builds its own artifact, with random weights. Give it only overrides, or nothing."
        )
    if args.peer:
        ENGINES[args.peer].require_installed()

    lines: list[FirstToken] = []
    with reporting(args, "first_token", lines, _cells, _print_table) as (device, progress, finished):
        deployment, prompts = deployment_of(args.words, args.context, device)
        run_first_tokens(deployment, prompts, device, not args.no_baseline, args.peer, progress, finished)
    faults = [fault for line in lines for fault in line.faults]
    raise_findings(faults, [], [failure for line in lines for failure in line.peer_failures])


def _cells(line: FirstToken) -> dict[str, str]:
    cells = {
        "model": printable(line.model),
        "format": line.format,
        "prompt": f"{line.prompt_tokens:,}",
        "first token ms": f"{line.first_token_ms:,.2f}",
        "predicted ms": f"{line.predicted_ms:,.2f}",
    }
    for name, ms in (("transformers", line.transformers_ms), ("vLLM", line.peers.get("vllm"))):
        cells[f"{name} ms"] = f"{ms:,.2f}" if ms else ""
        cells[f"over {name}"] = f"{ms / line.first_token_ms:.2f}" if ms else ""
    return cells | {"error": "" if line.error is None else f"{line.error:.4f}"}


def _print_table(gpu: str, lines: list[FirstToken]) -> None:
    print_table(f"Measured on {gpu}: the first token of a lone prompt", [*map(_cells, lines)], ("model", "format"))
