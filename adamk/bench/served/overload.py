"""What a replica makes of more requests than it can serve."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from math import inf

from adamk.scheduling.prediction.capacity import Served
from adamk.scheduling.prediction.traffic import at_percentile
from adamk.spec import Arrival, SloSpec

MULTIPLES = (2, 10)
"""Of a replica's capacity. Its goodput has reached its peak at the first."""


@dataclass(frozen=True)
class Overload:
    """The times are those of the admitted requests, at the SLO's percentile."""

    requests_per_s: float
    requests: int
    admitted: int
    goodput: float
    """The requests that met the SLO, for each second until the last had ended."""
    tpot_ms: float
    ttft_ms: float
    request_ms: float


def overloaded(replica: Served, arrivals: Sequence[Arrival], slo: SloSpec, per_s: float, seconds: float) -> Overload:
    """`arrivals` come again and again, at that rate and for so long."""
    period = arrivals[-1].time + 1
    endless = (it._replace(time=it.time + turn * period) for turn in count() for it in arrivals)
    sent = list(takewhile(lambda it: it.time <= arrivals[0].time + per_s * seconds, endless))
    outcomes = replica.at_rate(sent, per_s) or []
    admitted = [it for it in outcomes if it.last < inf]  # An idle replica admits the first.
    good = sum(not it.missed(slo.goals) for it in admitted)
    goodput = 1e3 * good / (max(it.last for it in admitted) - outcomes[0].arrival)
    return Overload(per_s, len(outcomes), len(admitted), goodput, **at_percentile(admitted, slo.percentile))
