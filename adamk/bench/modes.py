"""The ways to ask for a benchmark. Each gives its rows as they finish, which with a peer is at the end."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal

import torch

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import Bench, check_context
from adamk.bench.peers.rows import beside_vllm
from adamk.bench.prepare import prepare
from adamk.bench.results import Row, measure_each
from adamk.bench.suite import Case, arms_of
from adamk.compiler import Progress
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.device.host import check_host
from adamk.spec import Deployment

_DEFAULT_CONTEXT = 512


def deployment_for(overrides: Sequence[str], context: int | None, device: torch.device) -> Deployment:
    """Without a `context`, for the default one or as near as the model allows."""
    return local_deployment(overrides, context or _DEFAULT_CONTEXT, device, exact=context is not None)


def default_context(max_context: int | None) -> int:
    return min(_DEFAULT_CONTEXT, max_context or _DEFAULT_CONTEXT)


@dataclass(frozen=True)
class Run:
    device: torch.device
    baselines: bool
    progress: Progress
    on_row: Callable[[Row], None]
    peer: Literal["vllm"] | None = None

    def artifact(self, artifact: Artifact, weights: str | None, context: int | None) -> None:
        context = context or default_context(artifact.max_context)
        check_context(artifact, context)
        if self.device.type == "cuda":
            check_host(artifact, self.device)
        with self._finishing() as finish:
            for row in Bench(self.device, self.baselines, self.progress).rows(artifact, weights, context):
                finish(artifact, row)

    def overrides(self, overrides: Sequence[str], weights: str | None, context: int | None) -> None:
        artifact = build_in_cache(deployment_for(overrides, context, self.device), self.progress)
        self.artifact(artifact, "random" if weights is None else weights, context)

    def suite(self, cases: Sequence[Case]) -> None:
        jobs = []
        for case in cases:
            deployment = local_deployment(case.overrides, case.context, self.device)
            if deployment.gpu.memory_bytes < case.least_memory_gb * 10**9:
                self.progress.note(f"{case.name} is skipped, as it needs a card of {case.least_memory_gb} GB or more.")
            else:
                jobs.append((case, deployment))
        self._side_by_side(jobs, "random", self.baselines)

    def ablation(self, overrides: Sequence[str], weights: str | None, context: int | None) -> None:
        deployment = deployment_for(overrides, context, self.device)
        context = context or default_context(deployment.batch.max_context)
        jobs = [(Case(name, tuple(overrides), context), arm) for name, arm in arms_of(deployment).items()]
        self._side_by_side(jobs, "random" if weights is None else weights, baselines=False)

    def _side_by_side(self, jobs: Sequence[tuple[Case, Deployment]], weights: str, baselines: bool) -> None:
        """A job that fails, such as a model too large for the card, is raised once the others have been measured."""
        on_gpu = self.device.type == "cuda"
        # No row is the chain kernel's.
        timed = [replace(it, batch=replace(it.batch, chains="never")) for _, it in jobs]
        built = prepare(timed, self.device, baselines and on_gpu, self.progress)
        bench = Bench(self.device, baselines, self.progress)

        def measure(artifact: Artifact, case: Case) -> None:
            for row in bench.rows(artifact, weights, case.context, batches=not case.only_trees):
                finish(artifact, replace(row, name=case.name, must=case.must, aim=case.aim, lead=case.lead))

        with self._finishing() as finish:
            measure_each([(case.name, case) for case, _ in jobs], built, measure, self.progress.note)

    def _finishing(self) -> AbstractContextManager[Callable[[Artifact, Row], None]]:
        return beside_vllm(self.peer, self.device, self.progress, self.on_row)
