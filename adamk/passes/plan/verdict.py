"""The verdict, and the sentences that explain it."""

from collections.abc import Iterator

from adamk.artifact.plan import Latency, Memory, Verdict
from adamk.passes.plan.memory import explain_misfit
from adamk.spec import Target


def verdict_of(memory: Memory, latency: Latency) -> Verdict:
    if not memory.fits or latency.ruled_out:
        return "impossible"
    if latency.missed:
        return "misses"
    return "meets" if any(time.slo_ms is not None for time in latency.times.values()) else "no-slo"


def reasons_for(memory: Memory, latency: Latency, target: Target, calibrated: bool) -> Iterator[str]:
    if not memory.fits:
        yield explain_misfit(memory, target)
    subjects = {
        "tpot_ms": f"A token at batch {latency.batch} and context {latency.context}",
        "ttft_ms": f"The first token of a prompt of {latency.prompt_tokens}",
        "request_ms": f"A request of {latency.prompt_tokens} tokens in and {latency.output_tokens} out",
    }
    for key, time in latency.times.items():
        if time.slo_ms is None:
            continue
        goal = f"slo.{key}={time.slo_ms:g}"
        if key in latency.ruled_out:
            yield f"{subjects[key]} has a limit of {_ms(time.limit_ms, time.slo_ms)}, so no kernel can meet {goal}."
            continue
        basis = "" if key == "tpot_ms" else " from assumed figures for prefill"
        uncalibrated = "an uncalibrated card" if target.gpu.count == 1 else "several cards, which are not calibrated,"
        card = "" if calibrated else f" for {uncalibrated}"
        yield (
            f"{subjects[key]} is predicted{basis} to take {_ms(time.predicted_ms, time.slo_ms)}. With the margin of "
            f"{latency.margin:.0%}{card} that is {_ms(latency.needed_ms(time), time.slo_ms)}, "
            f"{'over' if key in latency.missed else 'within'} {goal}."
        )
    length = latency.prompt_tokens + latency.output_tokens
    if length > latency.context and (latency.ttft.slo_ms or latency.request.slo_ms):
        yield (
            f"The SLO's request of {length} tokens is longer than batch.max_context={latency.context}, so this build "
            "cannot serve it whole. Set slo.prompt_tokens and slo.output_tokens, or a longer context."
        )


def _ms(value: float, goal: float) -> str:
    """With enough digits to show which side of the goal it lies on."""
    least = 1 if value >= 10 else 2 if value >= 1 else 3
    digits = next((n for n in range(least, 7) if (round(value, n) > goal) == (value > goal)), 7)
    return f"{value:.{digits}f} ms"
