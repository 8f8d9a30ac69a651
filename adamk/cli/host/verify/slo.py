"""Whether the artifact meets its SLO: alone, under traffic, and overloaded."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from math import inf
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.cli.host.verify.findings import show
from adamk.cli.terminal.output import print_note
from adamk.errors import DoesNotFitError

if TYPE_CHECKING:
    import torch

    from adamk.measure.clients import Clients
    from adamk.runtime import Engine
    from adamk.verify.logits import Goal

_LEVERS = {
    "tpot_ms": ("batch.max_context", "batch.sizes"),
    "ttft_ms": ("slo.prompt_tokens",),
    "request_ms": ("batch.max_context", "batch.sizes", "slo.output_tokens"),
}
_CLIENT_SHARE = 0.05
"""Of `slo.ttft_ms`, by which the client may fall behind before a note says so."""


def time_alone(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.logits import Goal, time_token

    time, allowed = time_token(engine), engine.artifact.slo.tpot_ms
    measured = f"{time.percentile_ms:.3f} ms at p{time.percentile:g}, batch {time.batch} and context {time.context}"
    text = f"measured {measured} (median {time.median_ms:.3f} ms over {time.steps} steps)"
    show(args, "a token", text, {"time": asdict(time)})
    goals = [] if allowed is None else [Goal("tpot_ms", allowed, time.percentile_ms)]
    return goals + _time_requests(args, engine)


def _time_requests(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.latency import time_requests
    from adamk.verify.logits import Goal

    slo, goals = engine.artifact.slo, []
    if slo.ttft_ms is None and slo.request_ms is None:
        return []
    time = time_requests(engine)
    beams = f" in each of {time.beam_width} beams" if time.beam_width else ""
    for label, key, allowed, latency, tokens in (
        ("prefill", "ttft_ms", slo.ttft_ms, time.first_token, ""),
        ("request", "request_ms", slo.request_ms, time.whole, f" and {time.output_tokens} new ones{beams}"),
    ):
        if latency is None:
            continue
        text = (
            f"measured {latency.percentile_ms:.1f} ms at p{time.percentile:g}, for {time.prompt_tokens} prompt "
            f"tokens{tokens} (median {latency.median_ms:.1f} ms over {time.requests} requests)"
        )
        show(args, label, text, {"requests": asdict(time)})
        goals += [] if allowed is None else [Goal(key, allowed, latency.percentile_ms)]
    return goals


def time_traffic(args: Namespace, artifact: Artifact, alone: list[Goal]) -> list[Goal]:
    """Without a rate, the times `alone` count too: they are for the longest context, and for a beam search."""
    from adamk.bench.kernel import release_memory
    from adamk.bench.results import as_json
    from adamk.bench.served.holding import highest_rate, measure_traffic, served
    from adamk.verify.logits import Goal

    slo, capacity, searches = artifact.slo, artifact.plan.capacity, artifact.record.deployment.beam.width
    if searches and slo.requests_per_s:
        show(args, "traffic", "not measured for beam searches at a rate", {"traffic": None})
        return alone
    release_memory()
    print_note("Starting a server, to send it the SLO's traffic.")
    with served(artifact, args.weights, args.device) as server:
        traffic = measure_traffic(server, artifact, args.seconds)
        load = f"{traffic.requests_per_s:.3g} a second" if traffic.requests_per_s else "a full batch"
        text = (
            f"measured {traffic.ttft_ms:.1f} ms to the first token and {traffic.tpot_ms:.3f} ms a token at "
            f"p{slo.percentile:g}, over {traffic.requests} requests at {load}; {traffic.refused} were refused"
        )
        show(args, "traffic", text, {"traffic": as_json(traffic)})
        _note_late_client(artifact, server)
        if capacity:
            print_note(f"Looking for the highest rate that holds the SLO, for about {args.seconds} s at each.")
            rate = highest_rate(server, artifact, args.seconds)
            text = (
                f"measured {rate.measured or 0:g} requests a second over {rate.requests} requests, for which "
                f"{rate.predicted or 0:g} are predicted; the plan counts on {capacity.requests_per_s:g}"
            )
            show(args, "capacity", text, {"capacity": as_json(rate)})
            if rate.measured and slo.ttft_ms:  # Without that time, no request is refused for being late.
                _time_overload(args, artifact, server, rate.measured)
    least = {} if slo.requests_per_s else {goal.key: goal.measured_ms for goal in alone}
    times = {key: 0 if searches and key == "request_ms" else getattr(traffic, key) for key in slo.goals}
    return [Goal(key, allowed, max(times[key], least.get(key, 0))) for key, allowed in slo.goals.items()]


def _time_overload(args: Namespace, artifact: Artifact, server: Clients, per_s: float) -> None:
    from adamk.bench.results import as_json
    from adamk.bench.served.overload import MULTIPLES, overloaded
    from adamk.scheduling.prediction.traffic import arrivals_of

    slo, arrivals, found = artifact.slo, arrivals_of(artifact.slo, artifact.max_context), []
    for times in MULTIPLES:
        run = overloaded(server, arrivals, slo, times * per_s, args.seconds)
        found.append(as_json(run))
        text = (
            f"at {times} times that, {run.admitted} of {run.requests} requests were admitted, with "
            f"{run.ttft_ms:.1f} ms to the first token and {run.tpot_ms:.3f} ms a token at p{slo.percentile:g}; "
            f"{run.goodput:.3g} a second met the SLO"
        )
        show(args, "overload", text, {"overload": found})
        _note_late_client(artifact, server)


def _note_late_client(artifact: Artifact, server: Clients) -> None:
    if server.behind_ms > _CLIENT_SHARE * (artifact.slo.ttft_ms or inf):
        print_note(f"Those times include up to {server.behind_ms:.1f} ms by which the client itself fell behind.")


def judge(args: Namespace, artifact: Artifact, goals: list[Goal], device: torch.device) -> None:
    from adamk.bench.results import as_json
    from adamk.verify.logits import slo_verdict

    verdict = slo_verdict(goals, device)
    judged = ", ".join(f"{'meets' if goal.met else 'misses'} slo.{goal.key}={goal.allowed_ms:g}" for goal in goals)
    text = {"no-slo": "none is set", "not-judged": "not judged on the CPU"}.get(verdict, judged)
    show(args, "SLO", text, {"verdict": verdict, "goals": [as_json(goal) for goal in goals]})
    if verdict == "misses":
        percentile, missed = artifact.slo.percentile, [goal for goal in goals if not goal.met]
        lines = [f"{g.measured_ms:.3f} ms at p{percentile:g} misses slo.{g.key}={g.allowed_ms:g}." for g in missed]
        remedies = ", ".join(dict.fromkeys(key for goal in missed for key in _LEVERS[goal.key]))
        advice = f"An SLO above what was measured would pass. To be faster, use a faster card or lower {remedies}."
        raise DoesNotFitError(" ".join([*lines, advice]))
