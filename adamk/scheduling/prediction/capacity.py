"""The highest rate of requests under which a replica holds an SLO."""

from collections.abc import Mapping, Sequence
from math import floor, log10, sqrt
from typing import Protocol

from adamk.scheduling.prediction.traffic import Outcome, allowed_misses
from adamk.spec import Arrival, SloSpec

_BUSIEST = 0.95
"""Of a replica's throughput with a queue that never empties. Nearer to it, the queue outgrows any run."""
_FALLS = (0.8, 0.7, 0.5, *[0.25] * 4, *[0.01] * 4)
"""From one rate that is tried to the next, until one holds."""


class Served(Protocol):
    """A replica, simulated or real."""

    @property
    def batch(self) -> int: ...

    def at_rate(
        self, arrivals: Sequence[Arrival], per_s: float, goals: Mapping[str, float] | None = None, misses: float = ...
    ) -> list[Outcome] | None:
        """None if more than `misses` requests miss one of the goals."""

    def with_clients(self, arrivals: Sequence[Arrival], clients: int) -> list[Outcome]:
        """Each client takes the next request as soon as its last has ended. No request goes unanswered."""


def capacity_of(
    replica: Served,
    arrivals: Sequence[Arrival],
    slo: SloSpec,
    precision: float = 0.02,
    falls: Sequence[float] = _FALLS,
    guess: float | None = None,
) -> tuple[float, list[Outcome]] | None:
    """In requests a second, to within a share of `precision`, with what became of the requests at that rate.

    The first step from a `guess` is so small that one more run settles the rate.
    """
    misses = allowed_misses(len(arrivals), slo.percentile)
    most, rise = _rounded(_BUSIEST * _throughput(replica, arrivals)), 1 + 1.75 * precision
    low = high = min(_rounded(guess), most) if guess else most
    for fall in (1, 1 / rise, *falls) if guess else (1, *falls):
        high, low = low, _rounded(low * fall)
        if best := replica.at_rate(arrivals, low, slo.goals, misses):
            break
    else:
        return None
    while high == low < most:
        high, rise = min(_rounded(low * rise), most), rise**2
        if outcomes := replica.at_rate(arrivals, high, slo.goals, misses):
            low, best = high, outcomes
    while high > low * (1 + precision) and (middle := _rounded(sqrt(low * high))) > low:
        if outcomes := replica.at_rate(arrivals, middle, slo.goals, misses):
            low, best = middle, outcomes
        else:
            high = middle
    return low, best


def _throughput(replica: Served, arrivals: Sequence[Arrival]) -> float:
    """It leaves out the start and the end of the run, when the batch is not full."""
    batch = replica.batch
    alike = len({arrival[1:] for arrival in arrivals}) == 1
    requests = [arrivals[index % len(arrivals)] for index in range(max(0 if alike else len(arrivals), 8 * batch))]
    starts = sorted(outcome.first for outcome in replica.with_clients(requests, 2 * batch))
    count = (len(starts) // batch - 2) * batch
    return 1e3 * count / (starts[batch + count] - starts[batch])


def _rounded(per_s: float) -> float:
    """Down, to three digits."""
    power = 2 - floor(log10(per_s))
    return round(floor(per_s * 10.0**power + 1e-9) / 10.0**power, power)
