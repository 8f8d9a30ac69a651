"""A verdict in sentences."""

from collections.abc import Iterator

from adamk.artifact.plan import Capacity, Latency, Memory
from adamk.passes.plan.estimates import explain_misfit, holds_requests
from adamk.scheduling.prediction.traffic import context_needed
from adamk.spec import SloSpec, Target


def reasons_for(
    memory: Memory, latency: Latency, capacity: Capacity | None, target: Target, slo: SloSpec
) -> Iterator[str]:
    if not memory.fits:
        yield explain_misfit(memory, target)
    if not holds_requests(slo, target):
        subject = f"At p{slo.percentile:g}, a request of the trace" if slo.trace else "The SLO's request"
        yield (
            f"{subject} takes at least {context_needed(slo)} tokens, and batch.max_context={target.max_context} "
            "cannot hold it."
        )
        return
    yield from _times(latency, capacity, slo)
    if slo.trace:
        lengths = [arrival.prompt_tokens + arrival.output_tokens for arrival in slo.trace.arrivals]
        if longer := sum(length > target.max_context for length in lengths):
            yield f"Of {len(lengths)} requests from the trace, the {longer} that the context cannot hold are left out."
    elif slo.goals and (latency.prompt_tokens, latency.output_tokens) != (slo.prompt_tokens, slo.output_tokens):
        yield (
            f"To fit batch.max_context={target.max_context}, the request is cut to {latency.prompt_tokens} tokens in "
            f"and {latency.output_tokens} out. slo.prompt_tokens and slo.output_tokens describe your own."
        )
    if (
        target.cache_tokens
        and not slo.requests_per_s
        and (share := target.cache_tokens // latency.batch) < latency.context
    ):
        yield (
            f"The KV cache holds a full batch up to about {share} tokens a sequence. Beyond that, requests wait or are "
            "paused, which these times count only for the SLO's request."
        )


def _times(latency: Latency, capacity: Capacity | None, slo: SloSpec) -> Iterator[str]:
    request = f"A search of width {latency.beam_width} with" if latency.beam_width else "A request of"
    subjects = {
        "tpot_ms": f"A token at batch {latency.batch} and context {latency.context}",
        "ttft_ms": f"The first token of a prompt of {latency.prompt_tokens}",
        "request_ms": f"{request} {latency.prompt_tokens} tokens in and {latency.output_tokens} out",
    }
    # A miss needs no word on the times that are met.
    for key in latency.ruled_out or latency.missed or slo.goals:
        time, allowed = latency.times[key], slo.goals[key]
        if key in latency.ruled_out:
            limit = _ms(time.limit_ms, allowed)
            yield f"{subjects[key]} has a limit of {limit}, so no kernel can meet slo.{key}={allowed:g}."
            continue
        subject, load = subjects[key], " by itself"
        if slo.requests_per_s and (capacity or slo.trace):
            subject = {"tpot_ms": "A token", "ttft_ms": "The first token", "request_ms": "A request"}[key]
        if capacity:
            load = f" at {capacity.requests_per_s:g} requests a second"
        elif latency.batch > 1 and time.served_ms is not None:
            load = " among its neighbours' prefills" if key == "tpot_ms" else f" in a full batch of {latency.batch}"
        yield (
            f"{subject} is predicted to take {_ms(latency.needed_ms(time), allowed)}{load}, "
            f"{'over' if key in latency.missed else 'within'} slo.{key}={allowed:g}."
        )


def _ms(value: float, goal: float) -> str:
    """With enough digits to show which side of the goal it lies on."""
    least = 1 if value >= 10 else 2 if value >= 1 else 3
    digits = next((n for n in range(least, 7) if (round(value, n) > goal) == (value > goal)), 7)
    return f"{value:.{digits}f} ms"
