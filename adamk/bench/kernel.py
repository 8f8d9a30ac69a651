"""Measures artifacts beside the memory limit and the PyTorch baselines."""

import gc
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.graph import graph_to_json
from adamk.artifact.kernel import KernelInfo
from adamk.bench.results import Row
from adamk.compiler import Progress
from adamk.errors import AdamkError, DoesNotFitError, InputError
from adamk.graph import Graph
from adamk.graph.cost import step_bytes
from adamk.measure.baseline import time_baselines
from adamk.measure.reference import distance, float32_logits, same_bits
from adamk.measure.timing import Baselines, median_ms, read_bytes_per_ms
from adamk.measure.workload import KernelStep, Workload, bind_step, own_workload, prefill, scale_embedding
from adamk.passes.fuse import fuse
from adamk.passes.search.costs import Costs, Timings, costs_for
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.simulate import Simulation
from adamk.passes.smem import solve
from adamk.runtime.model import open_model
from adamk.runtime.runner import bind_kernel
from adamk.spec import Target


class Bench:
    """One run on one device. Its rows share a read rate, and those of one model, batch and context a baseline."""

    def __init__(self, device: torch.device, baselines: bool, progress: Progress) -> None:
        self._device = device
        self._wants_baselines = baselines
        self._progress = progress
        self._baselines: dict[tuple[str, int, int], Baselines] = {}
        progress.begin("limit")
        self.read_bytes_per_ms = read_bytes_per_ms(device)
        progress.end(f"memory reads at {self.read_bytes_per_ms / 1e6:,.0f} GB/s")

    def rows(self, artifact: Artifact, weights: str | None, context: int, batches: bool = True) -> Iterator[Row]:
        """A row for each of the artifact's `batches`, and for each size of tree. `weights` is as for `adamk.load`."""
        check_context(artifact, context)
        release_memory()
        self._progress.begin("weights")
        model = open_model(artifact, weights, self._device)
        artifact, tensors = model.artifact, dict(model.weights)
        del model  # Each step packs its own copies, which leaves their room to the reference and the baselines.
        if weights == "random":
            scale_embedding(artifact.graph, tensors)
        self._progress.end(f"{artifact.model_name} in {format_name(artifact.graph)}")
        steps = [(info, False) for info in artifact.batch_kernels if batches]
        steps += [(info, True) for info in artifact.kernels if info.takes_trees and info.batch <= context]
        for step in steps:
            release_memory()
            try:
                yield self._row(artifact, *step, tensors, context, real=weights != "random", last=step is steps[-1])
            except torch.OutOfMemoryError:
                raise DoesNotFitError(
                    f"{self._device} has no room for the reference of {artifact.model_name} at "
                    f"batch {step[0].batch}. Try a smaller --context."
                ) from None

    def _row(
        self,
        artifact: Artifact,
        info: KernelInfo,
        tree: bool,
        weights: dict[str, Tensor],
        context: int,
        real: bool,
        last: bool,
    ) -> Row:
        """A tree's baseline is a batch of as many rows."""
        self._progress.begin("step")
        workload = own_workload(artifact, weights, info.batch, context)
        workload, expected = with_reference(artifact, info, weights, workload, real)
        measured = _chain_with_reference(artifact, info, weights, workload) if tree else (workload, expected)
        row = self._time_step(artifact, info, weights, *measured)
        self._progress.end(f"{row.shape}: {row.step_ms:.3f} ms, {row.share:.1%} of the limit")
        if not self._wants_baselines:
            return row
        if tree:  # The chain has written into the first row's pages.
            workload, expected = with_reference(artifact, info, weights, workload, real=False)
        found = self._time_baselines(weights, workload, expected, last)
        return replace(row, baselines=found.times, baseline_failures=found.failures)

    def _time_step(
        self, artifact: Artifact, info: KernelInfo, weights: dict[str, Tensor], workload: Workload, expected: Tensor
    ) -> Row:
        step = bind_step(artifact, info, weights, workload)
        first = step.logits()
        step_ms = median_ms(step.launch, self._device)
        batch = 1 if workload.tree else info.batch
        read_bytes = step_bytes(artifact.graph, batch, workload.context, workload.experts)
        return Row(
            model=artifact.model_name,
            format=format_name(artifact.graph),
            packing="lossless" if info.packed else "none",
            batch=batch,
            tree_rows=info.batch if workload.tree else None,
            context=workload.context,
            code_path=info.code_path,
            smem_bytes=info.smem_bytes,
            step_ms=step_ms,
            limit_ms=read_bytes / self.read_bytes_per_ms,
            error=distance(first, expected),
            repeatable=same_bits(first, step.logits()),
            # The cost model is the megakernel's, and says nothing of PyTorch on a CPU.
            predicted_ms=predicted_ms(artifact, info.batch, workload.context) if self._device.type == "cuda" else None,
        )

    def _time_baselines(
        self, weights: dict[str, Tensor], workload: Workload, expected: Tensor, last: bool
    ) -> Baselines:
        """The `last` row's may use up the weights."""
        shape = json.dumps(graph_to_json(workload.graph)), workload.batch, workload.context
        if shape not in self._baselines:
            self._progress.begin("baselines")
            release_memory()
            self._baselines[shape] = found = time_baselines(weights, workload, expected, consume=last)
            self._progress.end(", ".join(f"{time.name} {time.step_ms:.3f} ms" for time in found.times) or "none ran")
            for failure in found.failures:
                self._progress.note(failure)
        return self._baselines[shape]


def with_reference(
    artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload, real: bool
) -> tuple[Workload, Tensor]:
    """A workload whose logits can be compared, and those logits in float32. `real` weights get a real cache."""
    if real:
        prefill(weights, workload)
    if artifact.graph.route:
        workload = _with_choices(artifact, info, weights, workload)
    return workload, float32_logits(weights, workload)


def _chain_with_reference(
    artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload
) -> tuple[Workload, Tensor]:
    """Each row's reference is a plain step, over the keys and values that the kernel stored for the rows before it."""
    chain = workload.as_chain()
    kernel = bind_kernel(artifact, info, weights, chain.cache)
    (step := KernelStep(kernel, chain)).logits()
    chain = replace(chain, choices=step.expert_choices() if artifact.graph.route else None)
    states = {layer: it.clone() for layer, it in chain.cache.recurrent.states.items()} if chain.cache.recurrent else {}
    expected = []
    for alone in map(chain.alone, range(chain.batch)):
        expected.append(float32_logits(weights, alone))
        if states:  # A chain stores the recurrent state of its first row alone.
            kernel.step(alone.tokens, alone.lengths, alone.tables, seats=alone.seats)
    for layer, state in states.items():
        assert chain.cache.recurrent
        chain.cache.recurrent.states[layer].copy_(state)
    return chain, torch.cat(expected)


def _with_choices(artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload) -> Workload:
    step = bind_step(artifact, info, weights, workload)
    step.logits()
    return replace(workload, choices=step.expert_choices())


def format_name(graph: Graph) -> str:
    """Such as `bf16`, `w4a16` or `w4a16+w8a16`."""
    sizes: Counter[str] = Counter()
    shapes = graph.tensors()
    for name, form in graph.formats().items():
        sizes[form.label] += prod(shapes[name])
    return "+".join(label for label, _ in sizes.most_common()) or graph.dtype


def check_context(artifact: Artifact, context: int) -> None:
    if context > artifact.max_context:
        raise InputError(
            f"--context is {context}, but {artifact.name} was built for at most {artifact.max_context} tokens. "
            f"Use --context {artifact.max_context} or less, or build with a larger batch.max_context."
        )


def release_memory() -> None:
    """What earlier rows held may hang in cycles, and PyTorch would keep it in blocks of the wrong sizes."""
    gc.collect()
    torch.cuda.empty_cache()


def predicted_ms(artifact: Artifact, batch: int, context: int) -> float | None:
    """The plan's figure at the end of a range of contexts. Inside one, its schedule is simulated again.

    None where this version of adamk cannot rebuild the schedule.
    """
    variant = next((each for each in artifact.plan.variants if each.batch == batch and each.context >= context), None)
    if variant is None or variant.context == context:
        return variant.predicted_ms if variant else None
    gpu, search = artifact.gpu, artifact.record.deployment.search
    target = Target(gpu, artifact.graph.dtype, (batch,), artifact.max_context, artifact.page_tokens, search.pin)
    target = replace(target, tree_rows=(batch,) * (batch in artifact.record.deployment.tree_rows))
    try:
        costs = costs_for(gpu)
        if search.record:
            target = replace(target, pin={**search.record.pin, **search.pin})
            costs = Costs(gpu, Timings(**search.record.timings))
        if packed := {name for info in artifact.kernels if info.batch == batch for name in info.packed}:
            weights = ((weight, layer) for op, layer in artifact.graph.unrolled() for weight in op.weights)
            packable = {weight.name for weight, layer in weights if weight.in_layer(layer) in packed}
            target = replace(target, packing="auto", packable=tuple(sorted(packable)))
        searcher = Searcher(solve(fuse(artifact.graph), target), target, costs)
        schedule = searcher.from_choices(batch, variant.context, variant.choices)
    except (AdamkError, TypeError):  # the latter for another version's timings
        return None
    return round(Simulation(schedule, context, gpu.code_path == "bulk").predict_ms(costs), 6)
