"""Runs a traced kernel, and keeps the timeline of a typical warm step."""

import torch

from adamk.artifact.artifact import Artifact
from adamk.errors import DoesNotFitError, InputError, UnavailableError
from adamk.measure.workload import Workload, random_workload
from adamk.runtime import load
from adamk.runtime.device.host import describe, select_device
from adamk.runtime.device.megakernel import Megakernel
from adamk.view.schedules import Schedule
from adamk.view.trace import Subject, Trace, from_marks

SAMPLES = 9
WARM_STEPS = 8
"""Queued back to back before each sample, so that it finds the clocks and the caches as a serving step does."""


def record(
    artifact: Artifact, digest: str, schedule: Schedule, rows: int, context: int, weights: str, device: str
) -> list[Trace]:
    """Steps of `rows` rows of `context` tokens, quickest first. `schedule` is the one that they run on."""
    target = _gpu(device)
    engine = load(artifact, weights, target, cuda_graphs=False)
    cache, info = engine.runner.cache, next(info for info in artifact.kernels if info.batch == schedule.batch)
    if info not in engine.artifact.kernels:
        raise DoesNotFitError(f"{target} has no room for the packed copies that the schedule reads. Free some memory.")
    tensors = engine.weights, cache.keys, cache.values, None, engine.runner.copies
    kernel = Megakernel(info, artifact.read(info.cubin), artifact.graph, *tensors, cache.recurrent, cache.window)
    workload = random_workload(artifact.graph, cache, rows, context, info.max_context)
    subject = Subject(artifact.name, describe(target).product, digest, schedule.batch, rows, context)
    return sorted((sample(kernel, workload, subject, schedule) for _ in range(SAMPLES)), key=lambda t: t.duration_ns)


def _gpu(name: str) -> torch.device:
    if name == "cpu":
        raise InputError("A trace times the megakernel, which does not run on --device cpu. Use the artifact's GPU.")
    if not torch.cuda.is_available():
        raise UnavailableError(f"A trace needs the artifact's GPU, and torch {torch.__version__} finds no CUDA GPU.")
    return select_device(name)


def sample(kernel: Megakernel, workload: Workload, subject: Subject, schedule: Schedule) -> Trace:
    for _ in range(WARM_STEPS + 1):
        kernel.step(workload.tokens, workload.lengths, workload.tables, seats=workload.seats)
    kernel.check()
    return from_marks(subject, schedule.runs(), kernel.marks().tolist())
