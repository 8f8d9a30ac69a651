"""The highest rate of requests under which the serving engine holds an SLO, without HTTP, and a peer's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import format_name
from adamk.bench.peers.vllm_run import Job
from adamk.bench.results import as_json
from adamk.errors import InputError
from adamk.measure.clients import Clients
from adamk.measure.senders import service_sender
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Options
from adamk.scheduling.prediction.traffic import arrivals_of, at_percentile, request_of
from adamk.spec import Arrival, SloSpec


@dataclass(frozen=True)
class Rate:
    model: str
    format: str
    batch: int
    """adamk's largest."""
    prompt_tokens: int
    output_tokens: int
    """Of a trace, these are the medians."""
    goals: Mapping[str, float]
    percentile: float
    requests_per_s: float
    """0 if no rate that was tried holds the SLO."""
    times: Mapping[str, float]
    """At that rate and the percentile, by the SLO's keys."""
    arrivals: Sequence[Arrival] = field(repr=False)
    """Every rate gets these, and so does a peer."""
    peers: Mapping[str, float] = field(default_factory=dict)
    peer_failures: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        return f"{self.prompt_tokens:,} tokens in and {self.output_tokens:,} out"

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        longest = max(it.prompt_tokens + it.output_tokens for it in self.arrivals)
        traffic = {"slo": {**self.goals, "percentile": self.percentile}, "arrivals": self.arrivals}
        return Job(config, mixture, longest, [self.batch], timed="capacity", traffic=traffic)

    def to_json(self) -> dict[str, Any]:
        found = as_json(self)
        return found | {"arrivals": len(found["arrivals"])}


def require_goals(slo: SloSpec) -> None:
    if not slo.goals:
        raise InputError("--capacity needs an SLO to hold. Set slo.tpot_ms, slo.ttft_ms or slo.request_ms.")


def measure_rate(artifact: Artifact, weights: str | None, device: torch.device, requests: int | None) -> Rate:
    """`weights` is as for `adamk.load`. Without `requests`, each rate gets as many as a plan simulates."""
    slo, batch = artifact.slo, artifact.largest_batch
    require_goals(slo)
    arrivals = arrivals_of(slo, artifact.max_context, requests)
    with service_sender(open_service(artifact, weights, device, Options(prefix_reuse=False))) as send:
        per_s, outcomes = Clients(send, artifact.graph.vocabulary, batch).capacity(arrivals, slo)
    times = at_percentile(outcomes, slo.percentile) if outcomes else {}
    model = artifact.model_name, format_name(artifact.graph), batch
    return Rate(*model, *request_of(slo, artifact.max_context), slo.goals, slo.percentile, per_s, times, arrivals)
