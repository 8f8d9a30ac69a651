"""Runs the experiment: builds and baselines side by side, and then the serving engine alone."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.bench.failures import Failures
from adamk.bench.kernel import release_memory
from adamk.bench.paper.load import BATCHES, CONTEXT, MODELS, Result, weights_of
from adamk.bench.paper.rivals import Rivals, time_rivals
from adamk.bench.paper.served import time_served
from adamk.bench.prepare import prepare, processes
from adamk.compiler import Progress
from adamk.measure.local import local_deployment
from adamk.spec import Deployment

_RIVAL_BYTES = 7 << 30
"""What a process of baselines takes of the card, for the paper's models."""


def deployments_of(overrides: Sequence[str], device: torch.device) -> list[Deployment]:
    """One for each line. Overrides may name another model, format or batch sizes."""
    keys = {word.lstrip("+").partition("=")[0] for word in overrides}
    models = [[]] if keys & {"model", "model.source"} else [[f"+model={name}"] for name in MODELS]
    packed = [] if "model.quantization" in keys else ["model.quantization=w4a16"]
    lines = []
    for model in models:
        deployment = local_deployment([*model, *overrides, *packed], CONTEXT, device)
        for batch in deployment.batch.sizes if keys & {"batch", "batch.sizes"} else BATCHES:
            lines.append(replace(deployment, batch=replace(deployment.batch, sizes=(batch,))))
    return lines


def run_paper(
    overrides: Sequence[str],
    device: torch.device,
    baselines: bool,
    progress: Progress,
    on_result: Callable[[Result], None],
) -> None:
    """A line that fails is raised once the others have been measured."""
    lines = deployments_of(overrides, device)
    with TemporaryDirectory(prefix="adamk-") as folder, processes(_rivals_at_once(lines, device)) as pool:
        jobs = [pool.submit(time_rivals, each, device, Path(folder)) for each in lines if baselines]
        built = prepare(lines, device, False, progress)
        rivals = [_awaited(job, line, progress) for job, line in zip(jobs, lines, strict=False)]

    failures, graph = Failures(progress.note), None
    weights: dict[str, Tensor] = {}
    for line, artifact, (times, failed) in zip(lines, built, rivals or [((), ())] * len(lines), strict=True):
        with failures.of(_name(line)):
            if not isinstance(artifact, Artifact):
                raise artifact
            if artifact.graph != graph:
                weights.clear()
                release_memory()
                graph, weights = artifact.graph, weights_of(artifact.graph, device)
            result = time_served(artifact, weights, line.batch.sizes[0], device)
            on_result(replace(result, baselines=times, baseline_failures=failed))
    failures.raise_first()


def _rivals_at_once(lines: Sequence[Deployment], device: torch.device) -> int:
    """The size of another model is not known before its build, so its processes go one at a time."""
    if device.type != "cuda" or lines[0].model.name not in MODELS:
        return 1
    return max(min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0] // _RIVAL_BYTES), 1)


def _awaited(job: Future[Rivals], line: Deployment, progress: Progress) -> Rivals:
    progress.begin("baselines")
    try:
        times, failures = job.result()
    except Exception as error:
        times, failures = (), (f"the baselines could not run. {error}",)
    found = ", ".join(f"{each.format} {each.request_ms:.2f} ms" for each in times)
    progress.end(f"{_name(line)}: {found or 'none ran'}")
    for failure in failures:
        progress.note(failure)
    return times, failures


def _name(line: Deployment) -> str:
    return f"{line.model.name}, batch {line.batch.sizes[0]}"
