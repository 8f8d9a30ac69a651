"""The requests that an SLO is judged on, and what became of them: in a simulation, or on a real server."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, inf, log
from random import Random

from adamk.spec import Arrival, SloSpec

_LATE_REQUESTS, _FEWEST, _MOST = 10, 400, 4000
"""A run has enough requests for the first many to lie beyond the percentile, within these bounds."""


@dataclass
class Outcome:
    """In milliseconds. A request that was refused takes for ever."""

    arrival: float
    tokens: int
    first: float = inf
    last: float = inf

    @property
    def times(self) -> dict[str, float]:
        """By the SLO's keys."""
        gap = inf if self.last == inf else (self.last - self.first) / max(self.tokens - 1, 1)
        return {"tpot_ms": gap, "ttft_ms": self.first - self.arrival, "request_ms": self.last - self.arrival}

    def missed(self, goals: Mapping[str, float]) -> list[str]:
        """A refusal misses every time, set or not."""
        return [key for key, ms in self.times.items() if ms == inf or ms > goals.get(key, inf)]


def allowed_misses(requests: int, percentile: float) -> int:
    return requests - ceil(round(requests * percentile / 100, 9))


def most_missed(outcomes: Sequence[Outcome], goals: Mapping[str, float]) -> int:
    """How many requests missed the time that was missed most."""
    return max(Counter(key for outcome in outcomes for key in outcome.missed(goals)).values(), default=0)


def at_percentile(outcomes: Sequence[Outcome], percentile: float) -> dict[str, float]:
    """Each time by the nearest rank."""
    times, rank = [outcome.times for outcome in outcomes], -1 - allowed_misses(len(outcomes), percentile)
    return {key: sorted(each[key] for each in times)[rank] for key in times[0]}


def request_of(slo: SloSpec, max_context: int) -> tuple[int, int]:
    """The tokens in and out of the SLO's request, or the medians of its trace, cut to what the context holds."""
    prompt, output = slo.prompt_tokens, slo.output_tokens
    if slo.trace:
        held = _held(slo.trace.arrivals, max_context) or slo.trace.arrivals
        prompt, output = (sorted(lengths)[len(held) // 2] for lengths in list(zip(*held, strict=True))[1:])
    elif prompt != SloSpec.prompt_tokens and output == SloSpec.output_tokens and prompt < max_context:
        output = min(output, max_context - prompt)
    if prompt + output > max_context:
        given = output != SloSpec.output_tokens and output < max_context
        output = output if given else max(min(output, max_context // 2), 1)
        prompt = max(min(prompt, max_context - output), 1)
    return prompt, output


def context_needed(slo: SloSpec) -> int:
    """For the requests that the operator has described. A length that is left at its default gives way."""
    if slo.trace:
        lengths = sorted(arrival.prompt_tokens + arrival.output_tokens for arrival in slo.trace.arrivals)
        return lengths[-1 - allowed_misses(len(lengths), slo.percentile)]
    prompt = 1 if slo.prompt_tokens == SloSpec.prompt_tokens else slo.prompt_tokens
    return prompt + (1 if slo.output_tokens == SloSpec.output_tokens else slo.output_tokens)


def arrivals_of(slo: SloSpec, max_context: int, most: int | None = None) -> list[Arrival]:
    """Up to `most` of the trace's requests that the context holds, or else of the SLO's request at random times."""
    most = most or _MOST
    if slo.trace and (held := _held(slo.trace.arrivals, max_context)):
        sample = sorted(Random(0).sample(held, min(most, len(held))))
        return [arrival._replace(time=arrival.time * len(sample) / len(slo.trace.arrivals)) for arrival in sample]
    count = min(max(ceil(round(100 * _LATE_REQUESTS / max(100 - slo.percentile, 1e-9), 6)), _FEWEST), most)
    # The quantiles of a Poisson process's gaps, shuffled: a short run then has the right rate, and the right bursts.
    gaps = [-log((index + 0.5) / count) for index in range(count)]
    Random(0).shuffle(gaps)
    lengths = request_of(slo, max_context)
    return [Arrival(round(time, 6), *lengths) for time in accumulate(gaps)]


def filling(batch: int, prompt_tokens: int, output_tokens: int) -> list[Arrival]:
    """For `batch` clients that each send a request when their last has ended. Only `counted` ones are judged.

    Their first requests have random lengths, so that they do not all start and end together.
    """
    random = Random(0)
    first = [Arrival(0, 1, random.randint(1, output_tokens)) for _ in range(batch)]
    return first + [Arrival(0, prompt_tokens, output_tokens)] * (3 * batch - 1)


def counted(outcomes: Sequence[Outcome], batch: int) -> Sequence[Outcome]:
    """Those of `filling` that had a full batch around them all along."""
    return outcomes[batch : 3 * batch]


def _held(arrivals: Sequence[Arrival], max_context: int) -> list[Arrival]:
    return [arrival for arrival in arrivals if arrival.prompt_tokens + arrival.output_tokens <= max_context]
