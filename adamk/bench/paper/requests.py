"""What each side is given, how its time is taken, and the float32 logits that it must end with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from adamk.bench.peers.vllm_run import Job
from adamk.bench.results import as_json, logit_faults
from adamk.graph import Graph
from adamk.measure.reference import without_tf32
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving.api import Event
from adamk.scheduling.rows import Row
from adamk.verify.upstream import Dequantised

PROMPT_TOKENS, OUTPUT_TOKENS = 64, 12
CONTEXT = PROMPT_TOKENS + OUTPUT_TOKENS

_WARM_UP, _ROUNDS = {"cuda": 2, "cpu": 0}, {"cuda": 9, "cpu": 1}


def prompts_of(graph: Graph, batch: int) -> list[list[int]]:
    return torch.randint(graph.vocabulary, (batch, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)).tolist()


def round_ms(run: Callable[[], object], device: torch.device) -> float:
    """The median, by the host's clock. `run` starts from prompts on the host, and ends with all the replies there."""
    times = []
    for _ in range(_WARM_UP[device.type] + _ROUNDS[device.type]):
        start = perf_counter()
        run()
        times.append((perf_counter() - start) * 1e3)
    return median(times[_WARM_UP[device.type] :])


def last_logits(
    graph: Graph, weights: Mapping[str, Tensor], prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
) -> Tensor:
    """In float32, those that each reply's last token is chosen from. They depend on prefill and on every step."""
    wide = Dequantised(graph, weights)
    cache = PagedCache(wide.graph, len(prompts), CONTEXT, next(iter(weights.values())).device, torch.float32)
    rows = [Row([*prompt, *replies[index][:-1]], 0, [index]) for index, prompt in enumerate(prompts)]
    with without_tf32():
        return Interpreter(wide.graph, wide, cache).forward(rows)


def likeliest_error(events: Sequence[Event], expected: Tensor) -> float:
    """A service shows only the likeliest tokens' log probabilities: their logits, less a constant for each row."""
    top = torch.tensor([event.logprobs.top for event in events if event.logprobs], dtype=torch.float64)
    offsets = top[..., 1] - expected.cpu().gather(1, top[..., 0].long())
    return float(offsets.var(dim=1).mean().sqrt() / expected.square().mean().sqrt().item())


@dataclass(frozen=True)
class Rival:
    format: str
    """As in a step's row. It is `bf16` or `fp16` for the model before it was quantised."""
    request_ms: float
    error: float


@dataclass(frozen=True)
class Result:
    """Times are from the start of a batch of requests until the last of them has its first token, or all its tokens."""

    model: str
    format: str
    batch: int
    first_token_ms: float
    request_ms: float
    error: float
    """Of the last step's logits from float32, by relative L2."""
    baselines: tuple[Rival, ...] = ()
    baseline_failures: tuple[str, ...] = ()
    peers: Mapping[str, float] = field(default_factory=dict)
    peer_failures: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        return f"batch {self.batch}"

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        lengths = [(self.batch, PROMPT_TOKENS, OUTPUT_TOKENS)]
        return Job(config, mixture, CONTEXT + 1, [self.batch], timed="request", lengths=lengths)

    @property
    def tokens_per_s(self) -> float:
        return self.batch * OUTPUT_TOKENS / self.request_ms * 1e3

    @property
    def faults(self) -> list[str]:
        faults = logit_faults(((each.format, each.error) for each in self.baselines), self.error)
        return [f"{self.model}, batch {self.batch}: {fault}." for fault in faults]

    def to_json(self) -> dict[str, Any]:
        lengths = {"prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
        return as_json(self) | lengths | {"tokens_per_s": self.tokens_per_s}
