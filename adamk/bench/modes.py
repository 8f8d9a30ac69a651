"""The ways to ask for a benchmark. Each gives its rows as they finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import Bench, check_context
from adamk.bench.prepare import prepare
from adamk.bench.results import Failures, Row
from adamk.bench.suite import Case, arms_of
from adamk.compiler import Progress
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.device.host import check_host
from adamk.spec import Deployment

DEFAULT_CONTEXT = 512


@dataclass(frozen=True)
class _Job:
    name: str
    deployment: Deployment
    context: int
    must: float | None = None
    aim: float | None = None
    lead: float | None = None


@dataclass(frozen=True)
class Run:
    device: torch.device
    baselines: bool
    progress: Progress
    on_row: Callable[[Row], None]

    def artifact(self, artifact: Artifact, weights: str | None, context: int | None) -> None:
        context = context or min(DEFAULT_CONTEXT, artifact.max_context)
        check_context(artifact, context)
        if self.device.type == "cuda":
            check_host(artifact, self.device)
        for row in Bench(self.device, self.baselines, self.progress).rows(artifact, weights, context):
            self.on_row(row)

    def overrides(self, overrides: Sequence[str], weights: str | None, context: int | None) -> None:
        deployment = local_deployment(overrides, context or DEFAULT_CONTEXT, self.device, exact=context is not None)
        self.artifact(build_in_cache(deployment, self.progress), "random" if weights is None else weights, context)

    def suite(self, cases: Sequence[Case]) -> None:
        jobs = []
        for case in cases:
            deployment = local_deployment(case.overrides, case.context, self.device)
            if deployment.gpu.memory_bytes < case.least_memory_gb * 10**9:
                self.progress.note(f"{case.name} is skipped, as it needs a card of {case.least_memory_gb} GB or more.")
            else:
                jobs.append(_Job(case.name, deployment, case.context, case.must, case.aim, case.lead))
        self._side_by_side(jobs, "random", self.baselines)

    def ablation(self, overrides: Sequence[str], weights: str | None, context: int | None) -> None:
        deployment = local_deployment(overrides, context or DEFAULT_CONTEXT, self.device, exact=context is not None)
        context = context or min(DEFAULT_CONTEXT, deployment.batch.max_context or DEFAULT_CONTEXT)
        jobs = [_Job(name, arm, context) for name, arm in arms_of(deployment).items()]
        self._side_by_side(jobs, "random" if weights is None else weights, baselines=False)

    def _side_by_side(self, jobs: Sequence[_Job], weights: str, baselines: bool) -> None:
        """A job that fails, such as a model too large for the card, is raised once the others have been measured."""
        on_gpu = self.device.type == "cuda"
        built = prepare([job.deployment for job in jobs], self.device, baselines and on_gpu, self.progress)
        bench = Bench(self.device, baselines, self.progress)
        failures = Failures(self.progress.note)
        for job, artifact in zip(jobs, built, strict=True):
            with failures.of(job.name):
                if not isinstance(artifact, Artifact):
                    raise artifact
                for row in bench.rows(artifact, weights, job.context):
                    self.on_row(replace(row, name=job.name, must=job.must, aim=job.aim, lead=job.lead))
        failures.raise_first()
