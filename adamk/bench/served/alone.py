"""What the server is compared with. It is measured before the server starts, as both need the card."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.bench.kernel import with_reference
from adamk.bench.results import logit_faults
from adamk.bench.served.cases import PAPER, Case
from adamk.bench.served.rounds import Shape
from adamk.errors import UnavailableError
from adamk.measure.baseline import time_baselines
from adamk.measure.timing import median_ms
from adamk.measure.workload import Workload, bind_step, random_workload, scale_embedding
from adamk.runtime import load
from adamk.runtime.http.benchmark_tokenizer import save_stand_in_tokenizer

_SHARD_TENSORS = 32


@dataclass(frozen=True)
class Alone:
    """The milliseconds of a step, for each of a case's shapes."""

    single: float | None
    many: float | None
    paper: float | None
    paper_baseline: float | None
    """None unless every baseline ran, and gave the right logits."""
    faults: tuple[str, ...] = ()
    baseline_failures: tuple[str, ...] = ()


def time_alone(
    artifact: Artifact, weights: str | None, case: Case, device: torch.device, baseline: bool, checkpoint: Path | None
) -> Alone:
    """Also writes the weights to the folder `checkpoint`, if one is given."""
    engine = load(artifact, weights, device, cuda_graphs=False)
    tensors, cache = dict(engine.weights), engine.runner.cache
    del engine  # or it would hold on to the weights that a baseline joins
    if checkpoint:
        _write_checkpoint(checkpoint, artifact, tensors)

    def workload_of(shape: Shape) -> Workload:
        return random_workload(artifact.graph, cache, shape.streams, shape.context, artifact.max_context)

    def kernel_of(shape: Shape) -> KernelInfo:
        return min((info for info in artifact.kernels if info.batch >= shape.streams), key=lambda info: info.batch)

    def step_ms(shape: Shape | None) -> float | None:
        if shape is None:
            return None
        step = bind_step(artifact, kernel_of(shape), tensors, workload_of(shape))
        time_ms = median_ms(step.launch, device)
        step.logits()  # A kernel that has given up is quick.
        return time_ms

    steps = step_ms(case.single), step_ms(case.many), step_ms(PAPER if case.paper else None)
    if not (baseline and case.paper):
        return Alone(*steps, None)
    if weights == "random":
        scale_embedding(artifact.graph, tensors)
    workload, expected = with_reference(artifact, kernel_of(PAPER), tensors, workload_of(PAPER), weights != "random")
    found = time_baselines(tensors, workload, expected)
    errors = ((each.name, each.error) for each in found.times)
    faults = tuple(f"{artifact.model_name}: {fault}." for fault in logit_faults(errors))
    fastest = None if faults or found.failures else min(each.step_ms for each in found.times)
    return Alone(*steps, fastest, faults, found.failures)


def _write_checkpoint(folder: Path, artifact: Artifact, tensors: Mapping[str, Tensor]) -> None:
    names = list(tensors)
    shards = [names[first : first + _SHARD_TENSORS] for first in range(0, len(names), _SHARD_TENSORS)]
    try:
        for number, shard in enumerate(shards, 1):
            file = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
            save_file({name: tensors[name] for name in shard}, file)
    except SafetensorError as error:
        raise UnavailableError(f"Cannot write the weights to {folder}: {error}. TMPDIR moves them.") from None
    (folder / "config.json").write_text(json.dumps(dict(artifact.model_config)))
    save_stand_in_tokenizer(artifact.graph.vocabulary, folder)
