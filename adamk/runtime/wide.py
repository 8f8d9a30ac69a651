"""Wide passes: decode steps of more rows than a megakernel takes, through prefill's products and helper kernels."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from adamk.artifact.helpers import Tile
from adamk.graph import Graph
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.megakernel import Tree, check_inputs
from adamk.runtime.device.prefill import FusedPrefill
from adamk.runtime.eager.interpreter import Collectives
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.runner import Kernel, ModelRunner, bind_kernel
from adamk.scheduling.rows import buckets_up_to
from adamk.spec import MOST_ROWS


class WidePass(FusedPrefill):
    """A `Kernel` without trees that chooses no token. Its rows are described on the device, so it waits for nothing."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        cache: PagedCache,
        helpers: Helpers,
        rows: int,
        max_context: int,
        collectives: Collectives | None = None,
    ) -> None:
        super().__init__(graph, weights, cache, helpers, rows, rows, max_context, collectives)
        self.logits = self._logits
        self.next_tokens = torch.zeros(rows, dtype=torch.int32, device=cache.device)
        self._numbers = torch.arange(rows, dtype=torch.int32, device=cache.device)

    def step(
        self,
        tokens: Tensor,
        lengths: Tensor,
        tables: Tensor,
        advance: bool = False,
        *,
        tree: Tree | None = None,
        seats: Tensor | None = None,
    ) -> None:
        """As `Megakernel.step`, but nothing checks the lengths and the token ids."""
        assert not advance and tree is None and seats is None
        check_inputs(len(self.logits), self._cache.device, tokens, lengths, tables)
        page_tokens, rows, live = self._cache.page_tokens, self._numbers[: len(tokens)], lengths > 0
        positions = (lengths - 1).clamp(min=0)
        pages = tables.gather(1, (positions // page_tokens).long()[:, None])[:, 0]
        tile = {"first": rows, "tokens": live.int(), "position": positions, "table": rows * tables.shape[1]}
        described = {
            "tiles": torch.stack([tile[name] for name in Tile._fields], dim=1),
            "tokens": tokens * live,
            "positions": positions,
            "lengths": lengths,
            "places": torch.where(live, pages * page_tokens + positions % page_tokens, -1),
            "last": rows,
            "tables": tables,
        }
        self._inputs.zero_()
        self._inputs[self._parts["places"]].fill_(-1)
        for name, values in described.items():
            self._inputs[self._parts[name]][: values.numel()].copy_(values.flatten())
        self._tokens = len(tokens)
        self._runs[bisect_left(self._buckets, len(tokens))]()

    def check(self) -> None:
        """Waits for the queued steps. Helper kernels have no faults of their own."""
        if self._cache.device.type == "cuda":
            torch.cuda.synchronize(self._cache.device)

    def reset(self) -> None:
        """There is nothing to clear."""


def wide_passes(
    runner: ModelRunner, weights: Mapping[str, Tensor], cuda_graphs: bool, collectives: Collectives | None = None
) -> dict[int, Kernel]:
    """By their rows, ascending. There are none unless the artifact's widest beam outgrows its kernels.

    Nor are there any with recurrent state.
    """
    artifact, cache, helpers = runner.artifact, runner.cache, runner.helpers
    if (width := artifact.record.deployment.beam.width or 0) <= MOST_ROWS or cache.recurrent:
        return {}
    rows = width + runner.capacity.rows - 1
    sizes = [size for size in buckets_up_to(rows) if size > MOST_ROWS]
    if cache.device.type == "cpu":
        info = replace(artifact.kernels[-1], batch=rows)
        return dict.fromkeys(sizes, bind_kernel(artifact, info, weights, cache, collectives))
    if not (helpers and helpers.info.prefill):
        return {}
    wide = WidePass(artifact.graph, weights, cache, helpers, rows, artifact.max_context, collectives)
    if cuda_graphs and not artifact.graph.route:
        wide.capture()
    return dict.fromkeys(sizes, wide)
