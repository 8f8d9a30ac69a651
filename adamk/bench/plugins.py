"""A step through the plugins' binding layer, over each engine's layout, beside the built-in one. No engine runs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import require_servable
from adamk.artifact.kernel import KernelInfo
from adamk.bench.kernel import check_context, release_memory, with_reference
from adamk.bench.results import as_json
from adamk.errors import InputError
from adamk.measure.reference import MAX_ERROR, distance
from adamk.measure.timing import brief_ms, displace_l2
from adamk.measure.workload import KernelStep, Workload, bind_step, own_workload, scale_embedding
from adamk.runtime.device.streams import captured
from adamk.runtime.model import open_model
from adamk.runtime.plugins.comparison import Trial, interpret
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.fit import Host
from adamk.runtime.plugins.pool import Pool, Step
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.vllm.adapter import look_up, numbered, pool_of

MAX_OVERHEAD = 0.03

_ROUNDS, _TURN_MS = 15, 20
SERVED = ("trtllm", "vllm-LBHNC")
"""The layouts of the commands that adamk prints. The other is vLLM's default."""
_UNEVEN = "vllm-LBHNC"
"""The only one in which the kernel reads layers whose heads differ."""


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
        return as_json(self) | {"overhead": self.overhead, "met": self.met}


def plugin_rows(artifact: Artifact, weights: str | None, context: int, device: torch.device) -> Iterator[PluginRow]:
    require_servable(artifact)
    if artifact.graph.recurrences:
        raise InputError("--plugins lays out keys and values alone. Time a hybrid with `adamk verify --engine vllm`.")
    check_context(artifact, context)
    release_memory()
    artifact = artifact.without_copies()
    tensors = open_model(artifact, weights, device).weights
    if weights == "random":
        scale_embedding(artifact.graph, tensors)
    for info in artifact.batch_kernels:
        workload = own_workload(artifact, tensors, info.batch, context)
        workload, expected = with_reference(artifact, info, tensors, workload, real=weights != "random")
        builtin = bind_step(artifact, info, tensors, workload)
        for layout in LAYOUTS if artifact.graph.has_one_cache_shape else [_UNEVEN]:
            *times, logits = _time(artifact, info, tensors, workload, builtin, LAYOUTS[layout](workload))
            builtin_ms, step_ms, kernel_ms = times
            error = distance(logits, expected)
            yield PluginRow(artifact.model_name, layout, info.batch, context, builtin_ms, step_ms, kernel_ms, error)


@dataclass(frozen=True)
class EnginePool:
    pool: Pool
    step: Step
    looks_up: bool
    """Whether the logits reach the sampler by their rows' numbers."""
    memory: Tensor | list[Tensor]


def _time(
    artifact: Artifact,
    info: KernelInfo,
    weights: Mapping[str, Tensor],
    load: Workload,
    builtin: KernelStep,
    laid: EnginePool,
) -> tuple[float, float, float, Tensor]:
    """The built-in step, the plugin's, its kernel's; and the plugin's logits."""
    graph, pool, step, device = artifact.graph, laid.pool, laid.step, load.device
    delegate = Delegate("the benchmark", Settings(str(artifact.path), strict=True), quiet=True)
    delegate.artifact = artifact  # Both sides run the plain kernels, so that the weights are on the card only once.
    delegate.start(Host(device, pool.dtype, artifact.max_context), {}, own=weights)
    delegate.accepts(info.batch, pool, lambda: Trial(step, lambda: interpret(graph, weights, pool, step)))
    kernel, hidden = delegate.kernel(info.batch), numbered(info.batch, graph.prologue[-1].width, pool)
    sampled: list[Tensor] = []

    def whole() -> None:
        logits = delegate.decode(step)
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
    delegate.check()
    return min([builtin_ms, *direct_ms]), step_ms, kernel_ms, logits.to(device)


def _turn_ms(arm: Callable[[], None], device: torch.device) -> float:
    displace_l2(device)
    return brief_ms(arm, device, _TURN_MS)


def trtllm_pool(workload: Workload) -> EnginePool:
    """The first cache manager's: a block has the keys and values of all layers, and tables count pages."""
    cache, layers = workload.cache, workload.graph.layers
    blocks, *page = cache.keys[0].shape
    memory = cache.keys[0].new_empty(blocks, layers, 2, *page)
    for layer in range(layers):
        memory[:, layer, 0], memory[:, layer, 1] = cache.keys[layer], cache.values[layer]
    pages = memory.view(-1, *page)
    views = [pages[2 * layer :][: len(pages) - 2 * (layers - 1)] for layer in range(layers)]
    offsets = torch.stack([workload.tables * 2 * layers + half for half in (0, 1)], dim=1)
    step = Step(workload.tokens, workload.lengths, offsets[:, 0], offsets[:, 1])
    return EnginePool(Pool.of(views, views), step, looks_up=False, memory=memory)


def vllm_pool(workload: Workload, tokens_outside: bool) -> EnginePool:
    """Each key lies beside its value. A block is ordered by token and then head, or the other way round."""
    caches = [torch.cat(pair, -1) for pair in zip(workload.cache.keys, workload.cache.values, strict=True)]
    if tokens_outside:
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    step = Step(workload.tokens, workload.lengths, workload.tables, workload.tables)
    return EnginePool(pool_of(caches), step, looks_up=True, memory=caches)


LAYOUTS: Mapping[str, Callable[[Workload], EnginePool]] = {
    "trtllm": trtllm_pool,
    "vllm-LBHNC": partial(vllm_pool, tokens_outside=False),
    "vllm-LBNHC": partial(vllm_pool, tokens_outside=True),
}
