"""The pass that gives the plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from adamk.artifact.plan import ModelSize, Plan, SmemPeaks, Variant
from adamk.checkpoint import Checkpoint
from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.ir.layout import GROUP_ROWS
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import ProjectPhase, Proven, Schedule, TiledPhase, Winner
from adamk.passes.plan.advice import Trial, advise
from adamk.passes.plan.estimates import (
    beam_rows,
    has_measured_rows,
    holds_requests,
    limit_ms,
    memory_of,
    search_context,
    verdict_of,
)
from adamk.passes.plan.plugins import with_plugins
from adamk.passes.plan.reasons import reasons_for
from adamk.passes.plan.serving import Server
from adamk.passes.shard import require_sharded
from adamk.scheduling.prediction.step_costs import KernelTime
from adamk.spec import Deployment, GpuSpec, Target


@dataclass(frozen=True)
class Judge:
    """It never raises on a bad verdict: the driver decides what that means."""

    name: ClassVar[str] = "plan"
    needs: ClassVar[tuple[type, ...]] = (OpGraph, Proven, Deployment, Checkpoint, Target)
    gives: ClassVar[type] = Plan

    def run(
        self, captured: OpGraph, proven: Proven, deployment: Deployment, checkpoint: Checkpoint, target: Target
    ) -> Plan:
        require_sharded(captured, target.gpu)
        graph, whole, schedules, slo = captured.graph, captured.whole, proven.schedules, deployment.slo
        variants = tuple(_variant(graph, target.gpu, winner, schedules.plain) for winner in schedules.winners)
        packed = {name for winner in schedules.winners for name in winner.schedule.packed_matrices}
        target = replace(target, packable=tuple(sorted(packed)))
        memory = memory_of(graph, target)
        kernels = [
            KernelTime(it.batch, it.context, it.predicted_ms) for it in variants if it.batch in target.batch_sizes
        ]
        beams = (it for it in variants if it.batch == beam_rows(target) and it.context >= search_context(target, slo))
        beams_ms = next((variant.predicted_ms for variant in beams), 0)
        calibrated = schedules.calibrated and has_measured_rows(target)
        server = Server(graph, target, slo, kernels, calibrated, beams_ms, chains=schedules.chains)
        held = holds_requests(slo, target)
        latency, capacity = server.judged() if held and memory.fits else (server.undisturbed, None)
        refused = not memory.fits or latency.missed or not held
        formats = Counter(map(str, graph.formats().values()))
        active = cost.active_parameters(whole) if whole.route else None
        model = ModelSize(deployment.model.name, whole.parameters, graph.dtype, dict(sorted(formats.items())), active)
        trial = Trial(schedules.stages, slo)
        plan = Plan(
            model=replace(model, packing="lossless") if packed else model,
            gpu=target.gpu.name,
            memory=memory,
            variants=variants,
            calibrated=calibrated,
            verdict=verdict_of(memory, latency, held),
            reasons=tuple(reasons_for(memory, latency, capacity, target, slo)),
            advice=advise(trial, whole, checkpoint, server, memory, latency) if refused else (),
            latency=latency,
            gpus=graph.ranks,
            capacity=capacity,
            chains=schedules.chains,
        )
        return with_plugins(plan, graph, checkpoint, deployment.model, target)


def _variant(graph: Graph, gpu: GpuSpec, winner: Winner, plain: Sequence[Winner]) -> Variant:
    schedule = winner.schedule
    others = (it for it in plain if it.schedule.batch == schedule.batch and it.schedule.context == schedule.context)
    return Variant(
        batch=schedule.batch,
        context=schedule.context,
        limit_ms=limit_ms(graph, gpu, schedule.batch, schedule.context, schedule.packed_matrices),
        predicted_ms=winner.predicted_ms,
        smem_bytes=schedule.smem_bytes,
        smem_peaks=smem_peaks(schedule),
        choices=schedule.choices,
        candidates_scored=winner.candidates_scored,
        runners_up=winner.runners_up,
        plain_ms=next((other.predicted_ms for other in others), None),
    )


def smem_peaks(schedule: Schedule) -> SmemPeaks:
    ring = schedule.ring
    split, whole, widest = [], [], 0
    for phase in schedule.phases:
        if isinstance(phase, TiledPhase):
            sizes = {region.name: region.size for region in phase.tiling.regions}
            split.append(sum(sizes.values()))
            if isinstance(phase, ProjectPhase):
                stage = phase.stage
                sizes["activations"] = stage.sharing(schedule.batch) * stage.columns * ELEMENT_BYTES
                widest = max(widest, *(codec.size_bytes(GROUP_ROWS, stage.matrix_columns) for codec in stage.codecs))
            whole.append(sum(sizes.values()))
    unsplit = schedule.workspace + ring.frames * max(widest - ring.frame_bytes, 0)
    return SmemPeaks(
        with_both=schedule.smem_bytes,
        without_reuse=schedule.workspace + sum(split),
        without_k_split=unsplit + max(whole),
        without_either=unsplit + sum(whole),
    )
