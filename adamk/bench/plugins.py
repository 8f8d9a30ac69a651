"""A step through the plugins' binding layer, over each engine's layout, beside the built-in one. No engine runs."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import KernelInfo
from adamk.bench.conditioning import prefill, scale_embedding
from adamk.bench.engine_pools import LAYOUTS, EnginePool
from adamk.bench.measure import check_context, release_memory
from adamk.bench.precision import distance
from adamk.bench.reference import float32_logits
from adamk.bench.row import MAX_ERROR, json_number
from adamk.bench.steps import bind_step
from adamk.bench.timing import median_ms
from adamk.bench.workload import Workload, random_workload
from adamk.runtime import load
from adamk.runtime.plugins.comparison import Trial
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.interpreted import interpret
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.takeover import Takeover
from adamk.runtime.serving.capture import captured

MAX_OVERHEAD = 0.03


@dataclass(frozen=True)
class PluginRow:
    model: str
    layout: str
    batch: int
    context: int
    builtin_ms: float
    step_ms: float
    """A replayed CUDA graph of all that the plugin queues for a step."""
    kernel_ms: float
    """The kernel alone over the same pool, launched as the built-in engine does."""
    error: float
    """Relative L2 distance of the logits from float32."""

    @property
    def overhead(self) -> float:
        return self.step_ms / self.builtin_ms - 1

    @property
    def right(self) -> bool:
        return self.error < MAX_ERROR

    @property
    def met(self) -> bool:
        return self.right and self.overhead <= MAX_OVERHEAD

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"error": json_number(self.error), "overhead": self.overhead, "met": self.met}


def plugin_rows(artifact: Artifact, weights: str | None, context: int, device: torch.device) -> Iterator[PluginRow]:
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
            builtin_ms = median_ms(builtin.launch, device)  # Anew for each, as the card's clock drifts.
            builtin.logits()
            step_ms, kernel_ms, logits = _time_plugin(artifact, info, engine.weights, workload, lay_out(workload))
            error = distance(logits, expected)
            yield PluginRow(artifact.model_name, layout, info.batch, context, builtin_ms, step_ms, kernel_ms, error)


def _time_plugin(
    artifact: Artifact, info: KernelInfo, weights: Mapping[str, Tensor], workload: Workload, laid: EnginePool
) -> tuple[float, float, Tensor]:
    pool, device, step = laid.pool, workload.device, laid.step()
    takeover = Takeover("the benchmark", Settings(str(artifact.path), strict=True), quiet=True)
    takeover.start(Host(device, pool.dtype, artifact.max_context), {}, own=weights)
    takeover.accepts(info.batch, pool, lambda: Trial(step, lambda: interpret(artifact.graph, weights, pool, step)))
    numbers = torch.arange(info.batch, device=device).to(pool.dtype)
    sampled: list[Tensor] = []

    def run() -> None:
        logits = takeover.decode(laid.step(), finite=laid.finite)
        sampled[:] = [logits[numbers.long()] if laid.looks_up else logits]

    (replay,) = captured([run], device) if device.type == "cuda" else (run,)
    kernel = takeover.kernel(info.batch)
    kernel_ms = median_ms(
        lambda: kernel.step(step.tokens, step.lengths, step.key_tables, value_tables=step.value_tables), device
    )
    kernel.logits.fill_(torch.nan)  # The result must be a replay's.
    step_ms = median_ms(replay, device)
    takeover.check()
    return step_ms, kernel_ms, sampled[0].clone()
