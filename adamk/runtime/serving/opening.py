"""Puts a service together from an artifact, weights and a device, and warms it up."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

import torch

from adamk.artifact.artifact import Artifact
from adamk.catalogue.tree import PrefixTree
from adamk.errors import CheckError, DoesNotFitError, InputError
from adamk.graph import cost
from adamk.registry import obtain
from adamk.runtime.device.streams import reserve_staging
from adamk.runtime.kv_cache import room_for_cache
from adamk.runtime.model import Given, Model, loading, open_model, with_draft
from adamk.runtime.runner import Capacity, ModelRunner
from adamk.runtime.scoring import PromptScorer
from adamk.runtime.serving import admission
from adamk.runtime.serving.api import MAX_LOGPROBS, Beam, Event, Options, ParameterError, Sampling, Service
from adamk.runtime.serving.checks import with_search
from adamk.runtime.serving.drafting import forced_speculation, grammar_speculation, open_drafter, timed_speculation
from adamk.runtime.serving.executor import Executor
from adamk.runtime.serving.headroom import spare_bytes
from adamk.runtime.serving.launcher import Launcher
from adamk.runtime.serving.service import Parts, ThreadedService
from adamk.runtime.wide import wide_passes
from adamk.scheduling.beam_plan import SearchPlanner
from adamk.scheduling.limits import BatchLimit, batch_limit, describe
from adamk.scheduling.loop import EngineLoop
from adamk.scheduling.memory.pages import PagePool
from adamk.scheduling.memory.window_size import WindowSize
from adamk.scheduling.memory.windows import Windows
from adamk.scheduling.memory.workspace import pass_tokens, room_bytes
from adamk.scheduling.routes import Routes
from adamk.scheduling.rows import CHUNK_TOKENS
from adamk.scheduling.scheduler import Recurrence, Scheduler
from adamk.scheduling.sequences import CheckedRequest
from adamk.scheduling.speculation import Speculation

_PREFIX_ROOM = {"cuda": 3, "cpu": 1}
"""The most pages that are added for prefixes, as a multiple of what the batch needs."""
_SEAT_SNAPSHOTS, _FEWEST_SNAPSHOTS = 4, 16
"""Of recurrent state, where they take no more than a quarter of the spare memory."""
_EVERYTHING = Sampling(temperature=1, top_k=2, top_p=0.9, presence_penalty=1, logprobs=MAX_LOGPROBS)


def open_service(
    artifact: str | Path | Artifact,
    weights: Given = None,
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
    model = with_draft(open_model(artifact, weights, device, options.cache_tokens), options.cache_tokens)
    return ThreadedService(model, options, partial(_prepare, model, options))


def _prepare(model: Model, options: Options) -> Parts:
    """Runs on the engine's thread: the current device and cuBLAS's handle are a thread's own."""
    artifact, on_gpu = model.artifact, model.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(model.device)
    largest = artifact.largest_batch
    rows = min(options.max_batch or largest, largest)
    with loading(model.device):
        pages, snapshots = _pool_pages(model, options, rows), _snapshots(model, options, rows)
        chunk_tokens = longest_pass(artifact, options, rows, room := prefill_room(model, rows, pages))
        capacity = capacity_of(artifact, pages, rows, chunk_tokens, room, snapshots)
        executor = open_executor(model, capacity, options.cuda_graphs)
        runner, notes = executor.runner, _helper_notes(executor.runner)
        _warm_up(executor)

    budget_ms, step_ms = admission.step_budget_ms(artifact), admission.step_ms_of(runner)
    limit = batch_limit(runner.batch_sizes, rows, artifact.max_context, budget_ms, step_ms)
    if budget_ms is not None:
        notes += describe(limit, rows, artifact.max_context, budget_ms)
    reuse, short_context = options.prefix_reuse, artifact.graph.short_context
    routes = executor.launcher.routes
    speculation = speculation_of(executor) or grammar_speculation(runner, routes)
    pool, pacer = PagePool(pages), admission.pacer_of(runner, options.chunk_tokens)
    scheduler = Scheduler(
        pool,
        artifact.page_tokens,
        limit,
        chunk_tokens,
        reuse,
        short_context,
        speculation,
        routes,
        pacer,
        _recurrence(runner),
        _windows(runner),
    )
    return Parts(scheduler, executor, planner_of(executor), notes, spare_bytes(model.device))


def capacity_of(
    artifact: Artifact, pages: int, rows: int, chunk_tokens: int, room: int, snapshots: int = 0
) -> Capacity:
    size = WindowSize.of(artifact)
    window_pages = size.pool_pages(pages, rows, chunk_tokens) if size else 0
    return Capacity(pages, rows, chunk_tokens, snapshots, window_pages, room)


def open_executor(model: Model, capacity: Capacity, cuda_graphs: bool) -> Executor:
    runner = model.runner(capacity, cuda_graphs)
    with loading(model.device):
        wide = model.group.wide_passes() if model.group else wide_passes(runner, model.weights, cuda_graphs)
        widened = replace(runner, kernels={**runner.kernels, **wide})
        launcher = Launcher(widened.kernels, admission.routes_of(widened))
        score = model.group.score if model.group else PromptScorer(runner, model.weights).score
        return Executor(runner, launcher, score, open_drafter(model, runner, cuda_graphs))


def plain_scheduler(
    runner: ModelRunner, speculation: Speculation | None = None, routes: Routes | None = None
) -> Scheduler:
    """With no SLO to hold the batch back, and no reuse of prefixes."""
    artifact, capacity = runner.artifact, runner.capacity
    limit = BatchLimit(dict.fromkeys(range(1, capacity.rows + 1), artifact.max_context))
    pool, short_context = PagePool(capacity.pages), artifact.graph.short_context
    routes = routes and replace(routes, budget_ms=None)
    sizes = artifact.page_tokens, limit, capacity.chunk_tokens
    kept = _recurrence(runner), _windows(runner)
    return Scheduler(pool, *sizes, False, short_context, speculation, routes, None, *kept)


def _windows(runner: ModelRunner) -> Windows | None:
    size, pages = WindowSize.of(runner.artifact), runner.capacity.window_pages
    return Windows(size, pages) if size and pages else None


def _recurrence(runner: ModelRunner) -> Recurrence | None:
    rows = runner.artifact.graph.chain_rows
    return Recurrence(rows, runner.capacity.snapshots) if rows else None


def planner_of(executor: Executor) -> SearchPlanner:
    artifact, capacity = executor.runner.artifact, executor.runner.capacity
    return SearchPlanner(artifact, capacity.pages, executor.launcher.routes, capacity.window_pages)


def planned_pages(artifact: Artifact, rows: int) -> int:
    """The KV cache that the plan counts, for a batch of so many rows."""
    deployment = artifact.record.deployment
    if deployment.batch.cache_tokens:
        return artifact.cache_pages
    return rows * -(-artifact.max_context // artifact.page_tokens) + deployment.beam_pages


def prefill_room(model: Model, rows: int, pages: int) -> int:
    """The bytes that prefill may work in, beside a KV cache of so many pages that is yet to be made."""
    artifact, memory = model.artifact, model.artifact.plan.memory
    free = _room(model)[1] - memory.working_bytes - model.cache_bytes(pages, rows, CHUNK_TOKENS)
    spare = min(memory.spare_bytes, free) if model.device.type == "cuda" else memory.spare_bytes
    return room_bytes(artifact.graph, artifact.max_context, spare)


def longest_pass(artifact: Artifact, options: Options, rows: int, room: int) -> int:
    """In tokens. Sizes that the operator chose hold whatever the room."""
    if not options.long_chunk_tokens and options.chunk_tokens == CHUNK_TOKENS:
        return pass_tokens(artifact.graph, rows, artifact.max_context, room)
    tokens = max(min(options.long_chunk_tokens or 0, artifact.max_context), options.chunk_tokens)
    return min(tokens, rows * artifact.max_context)


def speculation_of(executor: Executor) -> Speculation | None:
    """On a GPU this times a draft model's kernels, so call it before any page is in use."""
    return timed_speculation(executor.runner, executor.draft, executor.launcher.routes)


def _room(model: Model) -> tuple[int, int]:
    """As `room_for_cache`, beside the seats of any recurrent state. Prefill's copies give way only to a need."""
    free, spare = model.group.room() if model.group else room_for_cache(model.device)
    memory = model.artifact.plan.memory
    return free - memory.state_bytes, spare - memory.state_bytes - memory.unpacked_bytes * (model.device.type == "cuda")


def _snapshots(model: Model, options: Options, rows: int) -> int:
    artifact = model.artifact
    if not (options.prefix_reuse and (size := cost.recurrent_bytes(artifact.graph) // 2)):
        return 0
    pages = -(-options.cache_tokens // artifact.page_tokens) if options.cache_tokens else planned_pages(artifact, rows)
    spare = _room(model)[1] - artifact.plan.memory.working_bytes - model.cache_bytes(pages, rows, options.chunk_tokens)
    return max(0, min(max(_SEAT_SNAPSHOTS * rows, _FEWEST_SNAPSHOTS), spare // 4 // size))


def _pool_pages(model: Model, options: Options, rows: int) -> int:
    artifact, page_tokens, device = model.artifact, model.artifact.page_tokens, model.device
    size_of = partial(model.cache_bytes, rows=rows, chunk_tokens=options.chunk_tokens)
    free, spare = _room(model)
    if tokens := options.cache_tokens or artifact.record.deployment.batch.cache_tokens:
        pages = -(-tokens // page_tokens)
        if size_of(pages) > free:
            raise DoesNotFitError(
                f"A KV cache of {tokens:,} tokens takes {size_of(pages) / 2**30:.1f} GiB, and "
                f"{device} has {free / 2**30:.1f} GiB for it. Ask for a smaller one."
            )
        return pages
    needed = planned_pages(artifact, rows)
    if not options.prefix_reuse:
        return needed
    spare_pages = (spare - artifact.plan.memory.working_bytes - size_of(needed)) // max(model.page_bytes, 1)
    return needed + max(0, min(needed * _PREFIX_ROOM[device.type], spare_pages // 2))


def _warm_up(executor: Executor) -> None:
    """Real requests before the first client's: they prove that the model decodes, and load what CUDA loads lazily."""
    runner, events = executor.runner, list[Event]()
    cache, capacity, vocabulary = runner.cache, runner.capacity, runner.artifact.graph.vocabulary

    def run(
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        tree: PrefixTree | None = None,
        speculation: Speculation | None = None,
        routes: Routes | None = None,
    ) -> None:
        loop = EngineLoop(plain_scheduler(runner, speculation, routes), executor, events.extend)
        for index, prompt in enumerate(prompts):
            loop.scheduler.add(
                CheckedRequest(str(index), prompt, tree.depth if tree else 5 if speculation else 2, sampling, tree=tree)
            )
        while loop.turn():
            pass

    run([[vocabulary // 2], [vocabulary // 3]], Sampling())
    if all(event.error for event in events if event.finish_reason):
        raise CheckError(f"The first requests failed. {events[-1].error}")
    if cache.device.type == "cuda":
        reserve_staging(cache.device)
        for size in runner.kernels:
            run([[0]] * min(size, capacity.rows), _EVERYTHING)
        longest = min(capacity.chunk_tokens, runner.artifact.max_context - 1, cache.pages * cache.page_tokens - 1)
        run([[0] * longest], _EVERYTHING, PrefixTree.of([[0, 0]]))
        if runner.tree_rows and runner.artifact.max_context >= 8:
            for sampling in (_EVERYTHING, Sampling()):
                tree = None if executor.draft else PrefixTree.of([[0] * 4])  # It forces a draft.
                run([[0] * 3], sampling, tree, forced_speculation(runner, executor.draft))
                run([[0] * 3], sampling, routes=replace(executor.launcher.routes, prefill_ms=inf))
        if width := runner.artifact.record.deployment.beam.width:
            _warm_up_searches(executor, width)
    executor.steps = dict.fromkeys(executor.steps, 0)


def _warm_up_searches(executor: Executor, width: int) -> None:
    """Free text, a wide tree and a small one each take other operations."""
    runner, planner = executor.runner, planner_of(executor)
    loop = EngineLoop(plain_scheduler(runner, routes=planner.routes), executor, lambda _: None)
    firsts = range(min(width + 1, runner.artifact.graph.vocabulary))
    trees = None, PrefixTree.of([[token, 0, 0] for token in firsts]), PrefixTree.of([[0, 0, 0]])
    for number, tree in enumerate(trees if runner.artifact.max_context > 3 else ()):
        with suppress(ParameterError):  # The operator may have chosen a cache that holds only narrower beams.
            loop.scheduler.add(with_search(CheckedRequest(str(number), [0], 3, tree=tree), Beam(width), planner))
    while loop.turn():
        pass


def _helper_notes(runner: ModelRunner) -> list[str]:
    if runner.products and runner.products.unpacked_bytes < runner.artifact.plan.memory.unpacked_bytes:
        return [
            "The GPU has too little free memory for prefill's 16-bit copies of the quantised matrices, so each pass "
            "unpacks them. A first token is slower than the plan predicts."
        ]
    if runner.helpers and not runner.helpers.info.prefill:
        return ["No helper kernels cover this model's graph, so prefill runs op by op, which is slower."]
    if not runner.helpers and runner.cache.device.type == "cuda":
        return [
            "The artifact has no helper kernels, so prefill and sampling run op by op, which is slower. "
            "The pass adamk.passes.helpers.Helpers adds them."
        ]
    return []
