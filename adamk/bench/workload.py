"""The input of a measured step: full rows of random keys and values, in shuffled pages."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from adamk.artifact.graph import Graph
from adamk.runtime.cache import PagedCache

# Wide enough that attention picks out some tokens, so that a wrong key shows in the logits.
_CACHE_DEVIATION = 1.5


@dataclass(frozen=True)
class Workload:
    graph: Graph
    cache: PagedCache
    context: int
    """Tokens in each row, the one being decoded included."""
    tokens: Tensor
    lengths: Tensor
    tables: Tensor
    choices: Tensor | None = None
    """The experts that the measured step chose, [layers, batch, top]. The reference and the baselines use the same."""

    @property
    def batch(self) -> int:
        return len(self.tokens)

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @property
    def experts(self) -> float | None:
        """How many different ones a layer reads, on average."""
        return None if self.choices is None else fmean(len(set(it)) for it in self.choices.flatten(1).tolist())

    def in_view(self, layer: int) -> tuple[Tensor, Tensor]:
        """Contiguous copies of the keys and values that a layer sees: [batch, kv_heads, tokens, head_dim]."""
        window = self.graph.attention.attrs["windows"][layer]
        first = max(self.context - window, 0) if window else 0

        def gather(pages: Tensor) -> Tensor:
            rows = pages[self.tables.long()].transpose(1, 2).flatten(2, 3)
            return rows[:, :, first : self.context].clone(memory_format=torch.contiguous_format)

        return gather(self.cache.keys[layer]), gather(self.cache.values[layer])


def random_workload(graph: Graph, cache: PagedCache, batch: int, context: int, max_context: int) -> Workload:
    """Overwrites `cache`, which must hold `batch` rows of `max_context` tokens. The same shapes give the same input."""
    pages, _, page_tokens, _ = cache.keys[0].shape
    device = cache.keys[0].device
    generator = torch.Generator(device).manual_seed(1)
    for tensor in (*cache.keys, *cache.values):
        tensor.normal_(0, _CACHE_DEVIATION, generator=generator)
    shuffle = torch.Generator().manual_seed(2)
    row_pages = -(-max_context // page_tokens)
    tables = torch.randperm(pages, generator=shuffle)[: batch * row_pages].view(batch, row_pages)
    tokens = torch.randint(graph.vocabulary, (batch,), generator=shuffle)
    lengths = torch.full((batch,), context)
    tokens, lengths, tables = (tensor.to(device, torch.int32) for tensor in (tokens, lengths, tables))
    return Workload(graph, cache, context, tokens, lengths, tables)
