"""Whether a real server holds an artifact's SLO under its traffic, and up to which rate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf

from adamk.artifact.artifact import Artifact
from adamk.bench.served.client import serving
from adamk.bench.served.lone import complete
from adamk.measure.clients import FALLS, FEWEST, PRECISION, Clients
from adamk.passes.plan.serving import Server
from adamk.runtime.weights.sources import TokenizerSource, find_weights
from adamk.scheduling.prediction.capacity import Served, capacity_of
from adamk.scheduling.prediction.step_costs import KernelTime
from adamk.scheduling.prediction.traffic import Outcome, arrivals_of, at_percentile, counted, filling, request_of
from adamk.spec import Target


@dataclass(frozen=True)
class Traffic:
    """The times are at the SLO's percentile. They are infinite where the request at it was refused."""

    requests_per_s: float | None
    """None with the batch kept full."""
    requests: int
    refused: int
    tpot_ms: float
    ttft_ms: float
    request_ms: float

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], per_s: float | None, percentile: float) -> "Traffic":
        refused = sum(outcome.last == inf for outcome in outcomes)
        return cls(per_s, len(outcomes), refused, **at_percentile(outcomes, percentile))


@dataclass(frozen=True)
class HighestRate:
    """In requests a second, of one replica. None if no rate that was tried holds the SLO."""

    measured: float | None
    predicted: float | None
    """For the very same requests, and without the plan's margin."""
    requests: int


@contextmanager
def served(artifact: Artifact, weights: str | None, device: str) -> Iterator[Clients]:
    if weights != "random" and not TokenizerSource(artifact, find_weights(artifact, weights)).at_hand():
        weights = "random"  # A server needs a tokenizer, and those bring their own.
    options = ["--device", device, "--no-request-log", *([] if weights is None else [f"--weights={weights}"])]
    with serving([str(artifact.path.resolve()), *options]) as server:
        clients = Clients(partial(complete, server.url), artifact.graph.vocabulary, artifact.largest_batch)
        clients.with_clients(arrivals_of(artifact.slo, artifact.max_context, 2), 2)  # to warm HTTP up
        yield clients


def measure_traffic(server: Served, artifact: Artifact, seconds: float) -> Traffic:
    """A replica's share of the SLO's rate for about so long, or without one a full batch."""
    slo, batch, capacity = artifact.slo, artifact.largest_batch, artifact.plan.capacity
    if not slo.requests_per_s:
        outcomes = server.with_clients(filling(batch, *request_of(slo, artifact.max_context)), batch)
        return Traffic.of(counted(outcomes, batch), None, slo.percentile)
    # At a share far below its capacity, a replica would see too few requests to judge.
    per_s = max(slo.requests_per_s / capacity.replicas if capacity else 0, _least_rate(artifact))
    arrivals = arrivals_of(slo, artifact.max_context, max(ceil(per_s * seconds), FEWEST))
    return Traffic.of(server.at_rate(arrivals, per_s) or [], per_s, slo.percentile)


def highest_rate(server: Served, artifact: Artifact, seconds: float) -> HighestRate:
    """Each rate is tried for about so long."""
    slo, plan, deployment = artifact.slo, artifact.plan, artifact.record.deployment
    assert plan.capacity
    count = max(ceil(plan.capacity.requests_per_s * seconds), FEWEST)
    arrivals, batch = arrivals_of(slo, artifact.max_context, count), deployment.batch
    target = Target(artifact.gpu, artifact.graph.dtype, batch.sizes, artifact.max_context, batch.page_tokens)
    target = replace(target, tuning=deployment.search.record, cache_tokens=batch.cache_tokens)
    target = replace(target, packing=deployment.model.packing)
    kernels = [KernelTime(it.batch, it.context, it.predicted_ms) for it in plan.variants if it.batch in batch.sizes]
    predicted = Server(artifact.graph, target, slo, kernels, plan.calibrated, spares=False).capacity(count)
    guess = predicted.requests_per_s if predicted else None
    found = capacity_of(server, arrivals, slo, PRECISION, FALLS, guess)
    return HighestRate(found[0] if found else None, guess, len(arrivals))


def _least_rate(artifact: Artifact) -> float:
    """A quarter of the plan's capacity. If it has none, a request for each time that one takes alone."""
    capacity, latency = artifact.plan.capacity, artifact.plan.latency
    return capacity.requests_per_s / 4 if capacity else 1e3 / latency.request.predicted_ms if latency else 1
