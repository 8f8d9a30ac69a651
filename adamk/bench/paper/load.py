"""What each side is given, how its time is taken, and the float32 logits that it must end with."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.bench.conditioning import scale_embedding
from adamk.bench.precision import without_tf32
from adamk.runtime.batch import Row
from adamk.runtime.cache import PagedCache
from adamk.runtime.interpreter import Interpreter
from adamk.runtime.reference import Dequantised
from adamk.runtime.weights import random_weights

MODELS = ("qwen3-1.7b", "qwen2.5-1.5b")
BATCHES = (1, 2, 4, 8, 16)
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 12
CONTEXT = PROMPT_TOKENS + OUTPUT_TOKENS

_WARM_UP, _ROUNDS = {"cuda": 2, "cpu": 0}, {"cuda": 9, "cpu": 1}


def weights_of(graph: Graph, device: torch.device) -> dict[str, Tensor]:
    weights = random_weights(graph, device)
    scale_embedding(graph, weights)
    return weights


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
