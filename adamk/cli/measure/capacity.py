"""`adamk bench --capacity`: the highest rate of requests that holds an SLO, beside a peer's."""

from argparse import Namespace

from adamk.bench.capacity import Rate, measure_rate, require_goals
from adamk.bench.peers.rows import beside_vllm
from adamk.bench.results import raise_findings
from adamk.cli.host.engines import ENGINES
from adamk.cli.measure.bench import given
from adamk.cli.measure.tables import named_artifact, print_table, reporting
from adamk.cli.terminal.output import printable
from adamk.errors import InputError
from adamk.measure.local import build_in_cache, local_deployment
from adamk.scheduling.prediction.traffic import context_needed
from adamk.spec import SloSpec

_OTHERS = (
    "suite", "rows", "ablation", "context", "first_token", "beam", "items", "paper", "plugins", "serve", "streams",
    "seconds", "registry", "gigabytes", "tls",
)  # fmt: skip
_MAX_CONTEXT = 2048
"""A deployment's default."""


def execute(args: Namespace) -> None:
    if not args.capacity:
        raise InputError("--requests is the length of --capacity's runs. Add --capacity, or leave it out.")
    if others := given(args, *_OTHERS):
        flag = others[0].replace("_", "-")
        raise InputError(f"--capacity sends the SLO's requests, and does not go with --{flag}. Give one of them.")
    if args.peer:
        ENGINES[args.peer].require_installed()
    artifact, weights = named_artifact(args), args.weights

    lines: list[Rate] = []
    with reporting(args, "capacity", lines, _cells, _print_table) as (device, progress, finished):
        if not artifact:
            deployment = local_deployment(args.words, _context_for, device, exact=False)
            require_goals(deployment.slo)
            artifact, weights = build_in_cache(deployment, progress), "random" if weights is None else weights
        with beside_vllm(args.peer, device, progress, finished) as finish:
            progress.begin("capacity")
            rate = measure_rate(artifact, weights, device, args.requests)
            progress.end(f"{rate.shape}: {rate.requests_per_s:g} requests a second")
            finish(artifact, rate)
    raise_findings([], [], [failure for line in lines for failure in line.peer_failures])


def _context_for(slo: SloSpec) -> int:
    return max(context_needed(slo), _MAX_CONTEXT)


def _cells(line: Rate) -> dict[str, str]:
    peer = line.peers.get("vllm")
    return {
        "model": printable(line.model),
        "format": line.format,
        "in": f"{line.prompt_tokens:,}",
        "out": f"{line.output_tokens:,}",
        "SLO": f"{', '.join(f'{key} {ms:g}' for key, ms in line.goals.items())} at p{line.percentile:g}",
        "requests": f"{len(line.arrivals):,}",
        "a second": f"{line.requests_per_s:g}",
        "vLLM": "failed" if line.peer_failures else "" if peer is None else f"{peer:g}",
        "over vLLM": f"{line.requests_per_s / peer:.2f}" if peer else "",
    }


def _print_table(gpu: str, lines: list[Rate]) -> None:
    title = f"Measured on {gpu}: the highest rate that holds the SLO, without HTTP"
    print_table(title, [*map(_cells, lines)], ("model", "format", "SLO"))
