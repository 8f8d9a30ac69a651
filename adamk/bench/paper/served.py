"""adamk's side of one line: the serving engine, without HTTP."""

from collections.abc import Mapping
from queue import SimpleQueue
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import format_name
from adamk.bench.paper.load import OUTPUT_TOKENS, PROMPT_TOKENS, Result, last_logits, prompts_of, round_ms
from adamk.errors import CheckError
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import MAX_LOGPROBS, Event, Options, Request, Sampling


def time_served(artifact: Artifact, weights: Mapping[str, Tensor], batch: int, device: torch.device) -> Result:
    prompts, first_ms = prompts_of(artifact.graph, batch), []
    steps: SimpleQueue[tuple[float, list[Event]]] = SimpleQueue()
    # Every round has the same prompts, and must really prefill them.
    options = Options(prefix_reuse=False, chunk_tokens=batch * PROMPT_TOKENS)
    service = open_service(artifact, weights, device, options)

    def run(sampling: Sampling) -> list[list[Event]]:
        replies: list[list[Event]] = [[] for _ in prompts]
        requests = [Request(str(row), each, OUTPUT_TOKENS, sampling, True) for row, each in enumerate(prompts)]
        start = latest_first = perf_counter()
        service.submit(requests)
        while not all(reply and reply[-1].finish_reason for reply in replies):
            arrival, events = steps.get()
            for event in events:
                if event.error:
                    raise CheckError(f"A request of {artifact.model_name} at batch {batch} failed. {event.error}")
                replies[int(event.request)].append(event)
                latest_first = arrival if event.admission else latest_first
        first_ms.append((latest_first - start) * 1e3)
        return replies

    try:
        service.start(lambda events: steps.put((perf_counter(), list(events))))
        replies = run(Sampling(logprobs=MAX_LOGPROBS))
        first_ms.clear()
        request_ms = round_ms(lambda: run(Sampling()), device)
    finally:
        service.close()
    tokens = [[event.token or 0 for event in reply] for reply in replies]
    error = _error(replies, last_logits(artifact.graph, weights, prompts, tokens))
    return Result(artifact.model_name, format_name(artifact.graph), batch, median(first_ms), request_ms, error)


def _error(replies: list[list[Event]], expected: Tensor) -> float:
    """A service shows only the likeliest tokens' log probabilities: their logits, less a constant for each row."""
    top = torch.tensor([reply[-1].logprobs.top for reply in replies if reply[-1].logprobs], dtype=torch.float64)
    offsets = top[..., 1] - expected.cpu().gather(1, top[..., 0].long())
    return float(offsets.var(dim=1).mean().sqrt() / expected.square().mean().sqrt().item())
