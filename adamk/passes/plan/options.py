"""Looks for the counts of a card, and the batch sizes, with which one model passes. It searches no schedule in full."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil, exp, inf, sqrt

from adamk.ir.stages import Stages
from adamk.passes.plan.advice import Trial
from adamk.passes.plan.estimates import limit_ms
from adamk.passes.plan.packing import with_packable
from adamk.passes.plan.serving import Server
from adamk.scheduling.limits import token_budget_ms
from adamk.scheduling.prediction.step_costs import StepCost
from adamk.spec import GpuSpec, SloSpec, Target

_REQUESTS, _PRECISION = 200, 0.08
_ESTIMATED = 4
"""For each option that is wanted, so many get their kernel's time estimated."""
_USUAL_SHARE = 0.9
"""Of its limit, what a kernel is taken to reach until it has been estimated."""
_POOR_SEEDS, _SMALL_FRAME = 1.5, 8192
"""Seeds that take so many times the limit lack shared memory, and are tried with smaller frames too."""


@dataclass(frozen=True)
class Option:
    """It is predicted to pass. The times are in traffic, as a plan's are."""

    count: int
    batch: int
    replicas: int
    requests_per_s: float
    """Of one replica: its capacity, or without a rate what its full batch gets through."""
    ttft_ms: float
    tpot_ms: float

    @property
    def per_card(self) -> float:
        return self.requests_per_s / self.count


def options_for(
    gpu: GpuSpec, divided: Mapping[int, tuple[Stages, Target]], slo: SloSpec, batches: Sequence[int], most: int
) -> list[Option]:
    """Up to `most`. `divided` is by the count of cards. Only the likeliest pairs of count and batch are simulated."""
    hopeful = []
    for count, (stages, target) in divided.items():
        for batch in batches:
            trial, own = Trial(stages, slo), replace(target, gpu=replace(gpu, count=count), batch_sizes=(batch,))
            if own.packing == "lossless":  # What `auto` packs is for the whole search to decide, and only ever gains.
                own = with_packable(stages, own)
            if trial.could_pass(own):
                least_ms = limit_ms(stages.graph, own.gpu, batch, own.max_context, own.packable)
                hopeful.append((trial, trial.server(own, [least_ms / _USUAL_SHARE])))
    hopeful.sort(key=lambda pair: _promise(pair[1]))
    estimated = (_estimated(trial, server.target) for trial, server in hopeful)
    servers = sorted(islice(filter(None, estimated), _ESTIMATED * most), key=_promise)
    return list(islice(filter(None, map(_option, servers)), most))


def _estimated(trial: Trial, target: Target) -> Server | None:
    if not (times := trial.seed_times(target)):
        return None
    poor = times[0] > _POOR_SEEDS * limit_ms(trial.stages.graph, target.gpu, target.batch_sizes[0], target.max_context)
    if poor and "page_bytes" not in target.pin:
        times = min(times, trial.seed_times(replace(target, pin={**target.pin, "page_bytes": _SMALL_FRAME})) or times)
    server = trial.server(target, times)
    return None if server.undisturbed.missed else server


def _promise(server: Server) -> tuple[float, float]:
    """A guess from mean times at the cards that it takes, and then at their throughput, negated. It only ranks."""
    slo, latency, target = server.slo, server.undisturbed, server.target
    batch, count, tokens, slower = target.batch_sizes[0], target.gpu.count, latency.output_tokens, 1 + latency.margin
    steps, prefill_ms = StepCost(server.graph, target.gpu, server.kernels), latency.ttft.predicted_ms * slower
    budget_ms = token_budget_ms(slo, prefill_ms, tokens) or inf

    def gap_ms(rows: int) -> float:
        return steps.ms(rows, latency.context) * slower + (rows - 1) * prefill_ms / tokens

    if not slo.requests_per_s:
        return count if gap_ms(batch) <= budget_ms else inf, -batch / (prefill_ms + tokens * gap_ms(batch))
    shares_steps = steps.ms(batch, latency.context + tokens // 2) * slower <= budget_ms
    rows = max((rows for rows in range(2, batch + 1) if shares_steps and gap_ms(rows) <= budget_ms), default=1)
    per_ms = rows / (prefill_ms + tokens * gap_ms(rows))
    if slo.ttft_ms:
        # Seats must be spare, and prompts queue for prefill as for one server with a fixed time.
        waits, late = slo.ttft_ms / prefill_ms - 1, max(1 - slo.percentile / 100, 1e-3)
        loads = (0.9**power for power in range(1, 100))
        load = next((it for it in loads if it * exp(-2 * (1 - it) * max(waits, 0)) <= late), late)
        per_ms = min(per_ms * (1 - 0.9 / sqrt(rows)), load / prefill_ms)
    return count * ceil(slo.requests_per_s / 1e3 / per_ms), -per_ms / count


def _option(server: Server) -> Option | None:
    target, batch = server.target, server.target.batch_sizes[0]
    if (latency := server.latency()).missed:
        return None
    if not server.slo.requests_per_s:
        tpot_ms, ttft_ms, request_ms = map(latency.needed_ms, latency.times.values())
        per_s = (1 if target.beam_width else batch) * 1e3 / request_ms
        return Option(target.gpu.count, batch, 1, float(f"{per_s:.3g}"), ttft_ms, tpot_ms)
    if not (it := server.capacity(_REQUESTS, _PRECISION)):
        return None
    return Option(target.gpu.count, batch, it.replicas, it.requests_per_s, it.ttft_ms, it.tpot_ms)
