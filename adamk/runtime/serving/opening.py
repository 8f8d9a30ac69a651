"""Puts a service together from an artifact, weights and a device."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import DoesNotFitError, InputError
from adamk.graph import cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.registry import obtain
from adamk.runtime.decoders import Kernel
from adamk.runtime.device.helper_kernels import Helpers, load_helpers
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.device.prefill import open_prefill
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache, room_for_cache
from adamk.runtime.model import Model, load_model, loading, usable_device
from adamk.runtime.serving import admission
from adamk.runtime.serving.api import Options, Service
from adamk.runtime.serving.executor import Executor
from adamk.runtime.serving.interpreted import InterpretedKernel
from adamk.runtime.serving.pages import PagePool
from adamk.runtime.serving.sampler import Sampler
from adamk.runtime.serving.scheduler import Scheduler
from adamk.runtime.serving.service import Parts, ThreadedService
from adamk.runtime.serving.warmup import warm_up

if TYPE_CHECKING:
    from adamk.runtime.ranks.group import RankGroup

_PREFIX_ROOM = {"cuda": 3, "cpu": 1}
"""The most pages that are added for prefixes, as a multiple of what the batch needs."""


def open_service(
    artifact: str | Path | Artifact,
    weights: str | Path | Mapping[str, Tensor] | None = None,
    device: str | torch.device = "cuda",
    options: Options | None = None,
) -> Service:
    """Loads the weights. The first three arguments are those of `adamk.load`."""
    if not isinstance(artifact, Artifact):
        artifact = obtain(artifact)
    options = options or Options()
    if options.cache_tokens is not None and options.cache_tokens < artifact.max_context:
        raise InputError(
            f"A KV cache of {options.cache_tokens:,} tokens cannot hold one request at the artifact's context of "
            f"{artifact.max_context:,}."
        )
    if artifact.sharding:
        from adamk.runtime.ranks.opening import open_ranks

        rank_group, model = open_ranks(artifact, weights, str(device))
        return ThreadedService(
            model, options, partial(_prepare, model, options, rank_group.leader.device, rank_group), rank_group
        )
    target = usable_device(artifact, str(device), weights if isinstance(weights, Mapping) else {})
    with loading(target):
        model = load_model(artifact, weights, target)
    return ThreadedService(model, options, partial(_prepare, model, options, target))


def _prepare(model: Model, options: Options, device: torch.device, rank_group: "RankGroup | None" = None) -> Parts:
    """Runs on the engine's thread: the current device and cuBLAS's handle are a thread's own."""
    artifact, on_gpu = model.artifact, device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    largest = max(kernel.batch for kernel in artifact.kernels)
    rows = min(options.max_batch or largest, largest)
    chunk_tokens = min(options.chunk_tokens, rows * artifact.max_context)
    depth = 2 if on_gpu else 1
    with loading(device):
        pages = _pool_pages(model, options, rows, device, rank_group.room() if rank_group else room_for_cache(device))
        if rank_group:
            executor, notes = _rank_group_executor(artifact, rank_group, pages, rows, chunk_tokens)
        else:
            executor, notes = _executor(model, model.cache(pages), rows, chunk_tokens, options.cuda_graphs)
        warm_up(artifact, executor, rows, chunk_tokens, depth)

    budget_ms = admission.step_budget_ms(artifact)
    step_ms = executor.step_ms if on_gpu else partial(admission.predicted_ms, artifact.plan)
    limit = admission.batch_limit(list(executor.kernels), rows, artifact.max_context, budget_ms, step_ms)
    if budget_ms is not None:
        notes += admission.describe(limit, rows, artifact.max_context, budget_ms)
    reuse, short_context = options.prefix_reuse, artifact.graph.short_context
    scheduler = Scheduler(PagePool(pages), artifact.page_tokens, limit, chunk_tokens, reuse, short_context)
    return Parts(scheduler, executor, depth, notes)


def _pool_pages(model: Model, options: Options, rows: int, device: torch.device, room: tuple[int, int]) -> int:
    artifact, page_tokens = model.artifact, model.artifact.page_tokens
    weight = next(iter(model.weights.values()))
    page_bytes = cost.cache_bytes(artifact.graph, 1, 1, page_tokens) * weight.element_size() // ELEMENT_BYTES
    free, spare = room
    if options.cache_tokens is not None:
        pages = -(-options.cache_tokens // page_tokens)
        if pages * page_bytes > free:
            raise DoesNotFitError(
                f"A KV cache of {options.cache_tokens:,} tokens takes {pages * page_bytes / 2**30:.1f} GiB, and "
                f"{device} has {free / 2**30:.1f} GiB for it. Ask for a smaller one."
            )
        return pages
    needed = rows * -(-artifact.max_context // page_tokens)
    if not options.prefix_reuse:
        return needed
    spare_pages = (spare - artifact.plan.memory.working_bytes) // page_bytes - needed
    return needed + max(0, min(needed * _PREFIX_ROOM[device.type], spare_pages // 2))


def _executor(
    model: Model, cache: PagedCache, rows: int, chunk_tokens: int, graphs: bool
) -> tuple[Executor, list[str]]:
    artifact, graph, device = model.artifact, model.artifact.graph, cache.device
    interpreter = Interpreter(graph, model.weights, cache)
    kernels: dict[int, Kernel] = {}
    for info in sorted(artifact.kernels, key=lambda info: info.batch):
        if device.type == "cuda":
            cubin = artifact.read(info.cubin)
            kernels[info.batch] = Megakernel(info, cubin, graph, model.weights, cache.keys, cache.values)
        else:
            kernels[info.batch] = InterpretedKernel(interpreter, info.batch, graph.vocabulary)
        if info.batch >= rows:
            break

    helpers = load_helpers(artifact, device)
    prefill = open_prefill(artifact, model.weights, cache, helpers, chunk_tokens, rows, graphs)
    sampler = Sampler(rows, graph.vocabulary, device, helpers)
    return Executor(cache, kernels, prefill, sampler, rows, artifact.max_context), _helper_notes(helpers, device)


def _rank_group_executor(
    artifact: Artifact, rank_group: "RankGroup", pages: int, rows: int, chunk_tokens: int
) -> tuple[Executor, list[str]]:
    rank_group.prepare(pages, rows)
    prefill, device = rank_group.serve_prefill(chunk_tokens, rows), rank_group.leader.device
    helpers = load_helpers(artifact, device)
    sampler = Sampler(rows, artifact.graph.vocabulary, device, helpers)
    executor = Executor(rank_group.leader.cache, rank_group.kernels, prefill, sampler, rows, artifact.max_context)
    return executor, _helper_notes(helpers, device)


def _helper_notes(helpers: Helpers | None, device: torch.device) -> list[str]:
    if helpers and not helpers.info.prefill:
        return ["No helper kernels cover this model's graph, so prefill runs op by op, which is slower."]
    if not helpers and device.type == "cuda":
        return [
            "The artifact has no helper kernels, so prefill and sampling run op by op, which is slower. "
            "The pass adamk.passes.helpers.Helpers adds them."
        ]
    return []
