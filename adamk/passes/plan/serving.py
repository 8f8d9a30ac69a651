"""What the server would make of the SLO's traffic, by its own scheduler on a simulated clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from adamk.artifact.plan import Capacity, Chains, Latency
from adamk.errors import DoesNotFitError
from adamk.graph import Graph
from adamk.passes.plan.estimates import latency_of, prefill_of
from adamk.scheduling.limits import token_budget_ms
from adamk.scheduling.prediction.capacity import capacity_of
from adamk.scheduling.prediction.simulation import Replica
from adamk.scheduling.prediction.step_costs import KernelTime, StepCost
from adamk.scheduling.prediction.traffic import arrivals_of, at_percentile, counted, filling
from adamk.spec import Arrival, SloSpec, Target


@dataclass(frozen=True)
class Server:
    """`graph` is one rank's. `beams_ms` is for a step of `beam_rows`."""

    graph: Graph
    target: Target
    slo: SloSpec
    kernels: Sequence[KernelTime]
    calibrated: bool
    beams_ms: float = 0
    spares: bool = True
    """Whether every step and pass takes longer by the margin."""
    chains: Chains | None = None

    @cached_property
    def undisturbed(self) -> Latency:
        """No traffic is quicker."""
        return latency_of(self.graph, self.target, self.slo, self.kernels, self.calibrated, self.beams_ms, self.chains)

    def judged(self) -> tuple[Latency, Capacity | None]:
        """With a rate that some number of replicas can hold, the times are those at a replica's capacity."""
        latency = self.latency()
        if not self.slo.requests_per_s or latency.missed:
            return latency, None
        if not (capacity := self.capacity()):
            raise DoesNotFitError(
                "The SLO holds only for a request that has a replica to itself, so no rate is low enough. Loosen the "
                "SLO, or lower slo.percentile."
            )
        return _served(latency, vars(capacity)), capacity

    def latency(self) -> Latency:
        """With the batch kept full. With a rate, more replicas can always leave each request to itself."""
        latency, batch = self.undisturbed, self.target.batch_sizes[-1]
        if not self.slo.goals:
            return latency
        request = latency.prompt_tokens, latency.output_tokens
        if self.slo.requests_per_s:
            arrivals = arrivals_of(self.slo, self.target.max_context) if self.slo.trace else [Arrival(0, *request)]
            return _served(latency, at_percentile(self._replica.with_clients(arrivals, 1), self.slo.percentile))
        times = self._in_full_batch(self._replica)
        free = _served(latency, times)
        if free.missed or batch == 1 or self._budget_ms is None or self.slo.goals.keys() == {"tpot_ms"}:
            return free
        # The batch can be kept full. But a real server paces prefill, for which first tokens may wait longer.
        paced = self._in_full_batch(replace(self._replica, budget_ms=self._budget_ms, slowdown=1))
        return _served(latency, {key: max(ms, paced[key]) for key, ms in times.items()})

    def capacity(self, requests: int | None = None, precision: float = 0.02) -> Capacity | None:
        """For an SLO with a rate. Fewer `requests` give a rougher answer sooner."""
        slo = self.slo
        assert slo.requests_per_s
        replica = replace(self._replica, budget_ms=self._budget_ms, ttft_ms=slo.ttft_ms)
        if not (found := capacity_of(replica, arrivals_of(slo, self.target.max_context, requests), slo, precision)):
            return None
        per_s, times = found[0], at_percentile(found[1], slo.percentile)
        replicas = ceil(round(slo.requests_per_s / per_s, 9))
        return Capacity(max(replicas, 1), per_s, **{key: round(ms, 6) for key, ms in times.items()})

    def _in_full_batch(self, replica: Replica) -> dict[str, float]:
        latency, batch = self.undisturbed, replica.batch
        outcomes = replica.with_clients(filling(batch, latency.prompt_tokens, latency.output_tokens), batch)
        times = at_percentile(counted(outcomes, batch), self.slo.percentile)
        if self.target.beam_width:  # The request is then a search, which runs alone.
            del times["request_ms"]
        return times

    @property
    def _budget_ms(self) -> float | None:
        return token_budget_ms(self.slo, self.undisturbed.ttft.predicted_ms, self.undisturbed.output_tokens)

    @property
    def _replica(self) -> Replica:
        """No SLO holds it back."""
        target, latency, sizes = self.target, self.undisturbed, self.target.batch_sizes
        steps, longest = StepCost(self.graph, target.gpu, self.kernels), target.max_context
        searching = bool(target.beam_width and self.slo.requests_per_s)
        search_ms = (latency.request.predicted_ms - latency.ttft.predicted_ms) / max(latency.output_tokens - 1, 1)

        def step_ms(rows: int, context: int) -> float:
            return search_ms if searching else steps.ms(rows, context if self.slo.requests_per_s else longest)

        held = (1, target.cache_tokens) if target.cache_tokens else (sizes[-1], longest)
        return Replica(
            (1,) if searching else sizes,
            longest,
            target.page_tokens,
            held[0] * ceil(held[1] / target.page_tokens),
            prefill_of(self.graph, target, latency.prefill),
            step_ms,
            1 + latency.margin * self.spares,
            self.graph.short_context,
            max_tokens=max(it.output_tokens for it in self.slo.trace.arrivals) if self.slo.trace else None,
            has_host=bool(self.slo.requests_per_s),
        )


def _served(latency: Latency, times: Mapping[str, float]) -> Latency:
    """With those times under traffic, by the SLO's keys."""
    tpot, ttft, request = (
        replace(time, served_ms=round(times[key], 6)) if key in times else time for key, time in latency.times.items()
    )
    return replace(latency, tpot=tpot, ttft=ttft, request=request)
