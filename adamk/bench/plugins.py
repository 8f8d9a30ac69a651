"""A step through the plugins' binding layer, over each engine's layout, beside the built-in one. No engine runs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.artifact.servable import require_servable
from adamk.bench.conditioning import prefill, scale_embedding
from adamk.bench.engine_pools import LAYOUTS, SERVED, EnginePool
from adamk.bench.measure import check_context, release_memory
from adamk.bench.precision import distance
from adamk.bench.reference import float32_logits
from adamk.bench.row import MAX_ERROR, json_number
from adamk.bench.steps import Step, bind_step
from adamk.bench.timing import brief_ms, displace_l2
from adamk.bench.workload import Workload, random_workload
from adamk.runtime import load
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.interpreted import interpret
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.takeover import Takeover
from adamk.runtime.plugins.vllm.adapter import look_up, numbered
from adamk.runtime.serving.capture import captured

MAX_OVERHEAD = 0.03

_ROUNDS, _TURN_MS = 15, 20


@dataclass(frozen=True)
class PluginRow:
    model: str
    layout: str
    batch: int
    context: int
    builtin_ms: float
    """Launched directly or replayed, whichever is faster."""
    step_ms: float
    """A replayed CUDA graph of all that the plugin queues for a step."""
    kernel_ms: float
    """A replayed graph of the kernel alone, over the same pool."""
    error: float
    """Relative L2 distance of the logits from float32."""

    @property
    def overhead(self) -> float:
        return self.step_ms / self.builtin_ms - 1

    @property
    def right(self) -> bool:
        return self.error < MAX_ERROR

    @property
    def met(self) -> bool | None:
        """None for a right result in a layout that has no target."""
        return self.right and (self.overhead <= MAX_OVERHEAD if self.layout in SERVED else None)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"error": json_number(self.error), "overhead": self.overhead, "met": self.met}


def plugin_rows(artifact: Artifact, weights: str | None, context: int, device: torch.device) -> Iterator[PluginRow]:
    require_servable(artifact)
    check_context(artifact, context)
    release_memory()
    engine = load(artifact, weights, device)
    if weights == "random":
        scale_embedding(artifact.graph, engine.weights)
    for info in artifact.kernels:
        workload = random_workload(artifact.graph, engine.cache, info.batch, context, info.max_context)
        if weights != "random":
            prefill(engine.weights, workload)
        expected = float32_logits(engine.weights, workload)
        builtin = bind_step(artifact, info, engine.weights, workload)
        for layout, lay_out in LAYOUTS.items():
            *times, logits = _time(artifact, info, engine.weights, workload, builtin, lay_out(workload))
            builtin_ms, step_ms, kernel_ms = times
            error = distance(logits, expected)
            yield PluginRow(artifact.model_name, layout, info.batch, context, builtin_ms, step_ms, kernel_ms, error)


def _time(
    artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], load: Workload, builtin: Step, laid: EnginePool
) -> tuple[float, float, float, Tensor]:
    """The built-in step, the plugin's, its kernel's; and the plugin's logits."""
    graph, pool, step, device = artifact.graph, laid.pool, laid.step, load.device
    takeover = Takeover("the benchmark", Settings(str(artifact.path), strict=True), quiet=True)
    takeover.start(Host(device, pool.dtype, artifact.max_context), {}, own=weights)
    takeover.accepts(info.batch, pool, lambda: Trial(step, lambda: interpret(graph, weights, pool, step)))
    kernel, hidden = takeover.kernel(info.batch), numbered(info.batch, graph.prologue[-1].width, pool)
    sampled: list[Tensor] = []

    def whole() -> None:
        logits = takeover.decode(step, finite=laid.finite)
        sampled[:] = [look_up(logits, hidden) if laid.looks_up else logits]

    def alone() -> None:
        kernel.step(step.tokens, step.lengths, step.key_tables, value_tables=step.value_tables)

    def launched() -> None:
        builtin.launch()

    arms: list[Callable[[], None]] = [launched, whole, alone]
    if device.type == "cuda":
        arms = [*captured(arms, device), launched]
    # In turns, so that a drifting clock favours none.
    rounds = [[_turn_ms(arm, device) for arm in arms] for _ in range(_ROUNDS if device.type == "cuda" else 1)]
    builtin_ms, step_ms, kernel_ms, *direct_ms = map(fmean, zip(*rounds, strict=True))
    builtin.logits()  # A step that gave up is quick, and must not pass for a fast one.
    kernel.logits.fill_(torch.nan)
    arms[1]()
    logits = sampled[0].cpu()
    takeover.check()
    return min([builtin_ms, *direct_ms]), step_ms, kernel_ms, logits.to(device)


def _turn_ms(arm: Callable[[], None], device: torch.device) -> float:
    displace_l2(device)
    return brief_ms(arm, device, _TURN_MS)
