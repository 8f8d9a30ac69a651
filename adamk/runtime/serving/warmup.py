"""Real requests before the first client's: they prove that the model decodes, and load what CUDA loads lazily."""

from collections.abc import Sequence

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError
from adamk.runtime.device.copies import reserve_staging
from adamk.runtime.serving.admission import BatchLimit
from adamk.runtime.serving.api import MAX_LOGPROBS, Event, Sampling
from adamk.runtime.serving.executor import Executor
from adamk.runtime.serving.pages import PagePool
from adamk.runtime.serving.pipeline import Pipeline
from adamk.runtime.serving.requests import Order
from adamk.runtime.serving.scheduler import Scheduler
from adamk.runtime.serving.tree import PrefixTree

_EVERYTHING = Sampling(temperature=1, top_k=2, top_p=0.9, presence_penalty=1, logprobs=MAX_LOGPROBS)


def warm_up(artifact: Artifact, executor: Executor, rows: int, chunk_tokens: int, depth: int) -> None:
    cache, context, vocabulary = executor.cache, artifact.max_context, artifact.graph.vocabulary
    limit = BatchLimit(dict.fromkeys(range(1, rows + 1), context))
    scheduler = Scheduler(PagePool(cache.pages), cache.page_tokens, limit, chunk_tokens, reuse=False)
    events: list[Event] = []
    pipeline = Pipeline(scheduler, executor, depth, events.extend)

    def run(prompts: Sequence[Sequence[int]], sampling: Sampling, tree: PrefixTree | None = None) -> None:
        for index, prompt in enumerate(prompts):
            scheduler.add(Order(str(index), prompt, 2, sampling, tree=tree))
        while pipeline.turn():
            pass

    run([[vocabulary // 2], [vocabulary // 3]], Sampling())
    if all(event.error for event in events if event.finish_reason):
        raise CheckError(f"The first requests failed. {events[-1].error}")
    if cache.device.type == "cuda":
        reserve_staging(cache.device)
        for size in executor.kernels:
            run([[0]] * min(size, rows), _EVERYTHING)
        longest = min(chunk_tokens, context - 1, cache.pages * cache.page_tokens - 1)
        run([[0] * longest], _EVERYTHING, PrefixTree([[0, 0]]))
    executor.steps = dict.fromkeys(executor.steps, 0)
