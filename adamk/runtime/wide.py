"""Wide passes: decode steps of more rows than a megakernel takes, through prefill's products and helper kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from adamk.artifact.helpers import TILE_TOKENS, Launch, Tile
from adamk.graph import CARRIED, Graph
from adamk.graph.ops import LatentAttention
from adamk.runtime.device.helper_kernels import Helpers
from adamk.runtime.device.megakernel import Tree, check_inputs
from adamk.runtime.device.prefill import FusedPass
from adamk.runtime.device.products import Products
from adamk.runtime.eager.interpreter import Collectives
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.runner import Kernel, ModelRunner, bind_kernel
from adamk.scheduling.prefill_routes import Form
from adamk.scheduling.rows import buckets_up_to
from adamk.spec import MOST_ROWS


class WidePass(FusedPass):
    """A `Kernel` without trees that chooses no token. Its rows are described on the device, so it waits for nothing."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        cache: PagedCache,
        helpers: Helpers,
        rows: int,
        sequences: int,
        max_context: int,
        collectives: Collectives | None = None,
        products: Products | None = None,
    ) -> None:
        """Its rows are those of so many `sequences` at most, where a search counts as one."""
        assert helpers.info.prefill and helpers.info.beams
        launches = replace(helpers.info.prefill, body=helpers.info.beams.wide_body)
        super().__init__(graph, weights, cache, helpers, launches, rows, rows, collectives, products)
        self.logits = self._logits
        self.next_tokens = torch.zeros(rows, dtype=torch.int32, device=cache.device)
        self._numbers = torch.arange(rows, dtype=torch.int32, device=cache.device)
        self._tables = self._numbers.new_zeros((cache.table_count, rows, -(-max_context // cache.page_tokens)))
        self._packed = graph.formats()
        self._partings = sequences - 1
        self._bundles = self._numbers.new_zeros((self._most_bundles(rows), len(Tile._fields)))
        self._addresses |= {"bundles": self._bundles.data_ptr(), "row_pages": self._tables.shape[2]}
        for layer, context in enumerate(self._contexts):
            context["tables"] = self._tables[cache.table_of(layer)].data_ptr()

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
        self._tokens = count = len(tokens)
        self._words.all.zero_()
        self._tables.zero_()
        self._words["tokens"][:count] = tokens
        self._words["lengths"][:count] = lengths
        for own, given in zip(self._tables, tables.chunk(len(self._tables), dim=1), strict=True):
            own[:count, : given.shape[1]] = given
        self._queue(self._bucket(count), Form())

    def _run(self, tokens: int, form: Form) -> None:
        part = {name: self._words[name][:tokens] for name in ("tokens", "positions", "lengths")}
        page_tokens = self._cache.page_tokens
        live, positions = part["lengths"] > 0, torch.clamp(part["lengths"] - 1, min=0, out=part["positions"])
        for name, tables in zip(self._places, self._tables, strict=True):
            pages = tables[:tokens].gather(1, (positions // page_tokens).long()[:, None])[:, 0]
            self._words[name][:tokens].copy_(torch.where(live, pages * page_tokens + positions % page_tokens, -1))
        part["tokens"].mul_(live)
        torch.clamp(self._numbers, max=tokens - 1, out=self._words["last"])
        self._bundle(tokens)
        super()._run(tokens, form)

    def _score(self, last: Tensor, form: Form) -> None:
        """A plain head gives its float32 sums, as a megakernel's does. That also spares a copy of all the logits."""
        *before, head = self._epilogue
        names = [name for own in head.weights for name in own]
        is_plain = head.launch.kind == "linear" and len(names) == len(head.launch.inputs) == 1
        if not (before and is_plain and last.is_cuda and names[0] not in self._packed):
            return super()._score(last, form)
        values = {CARRIED: last}
        self._section(before, values, len(last), form)
        torch.mm(values[head.launch.inputs[0]], self._weights[names[0]].T, out_dtype=torch.float32, out=self._logits)

    def _bundle(self, rows: int) -> None:
        """A bundle ends after 16 rows, and where the prompt changes. Any cut is right, and this one is quick.

        The beams of a prompt that fills no page look like other sequences, so only the last changes count.
        """
        numbers, first_pages = self._numbers[:rows], self._tables[0, :rows, 0]
        begins = (first_pages != first_pages.roll(1)) & (self._words["lengths"][:rows] > 0)
        begins &= begins.sum() - begins.cumsum(0) < self._partings
        begins |= numbers % TILE_TOKENS == 0
        counts = numbers.new_zeros(len(self._bundles)).scatter_add_(0, begins.cumsum(0) - 1, torch.ones_like(numbers))
        self._bundles[:, Tile._fields.index("first")] = counts.cumsum(0) - counts
        self._bundles[:, Tile._fields.index("tokens")] = counts

    def _most_bundles(self, rows: int) -> int:
        return -(-rows // TILE_TOKENS) + self._partings

    def _attend(self, launch: Launch, operands: Sequence[Tensor], layer: int, form: Form) -> Tensor:
        rows = len(operands[0])
        if op := next((op for op in self._graph.layer(layer) if op.is_a(LatentAttention)), None):
            (means,) = self._launch(launch, [LatentAttention.absorbed(op, *operands).flatten(1)], rows, rows, layer)
            return LatentAttention.expanded(op, means, operands[-1])
        return self._launch(launch, operands, rows, self._most_bundles(rows), layer)[0]

    def check(self) -> None:
        """Waits for the queued steps. Helper kernels have no faults of their own."""
        if self._cache.device.type == "cuda":
            torch.cuda.synchronize(self._cache.device)

    def replay(self, lasts: Tensor | None = None) -> None:
        """It takes no chains."""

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
    if not (helpers and helpers.info.beams and helpers.info.beams.wide_body):
        return {}
    shape = rows, runner.capacity.rows, artifact.max_context
    wide = WidePass(artifact.graph, weights, cache, helpers, *shape, collectives, runner.products)
    if cuda_graphs:
        wide.capture()
    return dict.fromkeys(sizes, wide)
