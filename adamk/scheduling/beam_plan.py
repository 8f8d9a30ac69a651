"""The steps and pages of a beam search, all known before it begins. So no step waits to hear what the last one chose.

The beams share the prompt's whole pages. From there on each has a *lane*: pages that only its row writes to.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from sys import maxsize

from adamk.artifact.artifact import Artifact
from adamk.catalogue.tree import PrefixTree
from adamk.scheduling.memory.window_size import WindowSize
from adamk.scheduling.parameters import Beam, ParameterError
from adamk.scheduling.routes import Routes


@dataclass(frozen=True)
class SearchPlan:
    """A *depth* is a number of new tokens. The step at a depth scores the tokens that may follow so many."""

    beam: Beam
    beams: Sequence[int]
    """The most that can be alive, at each depth that has a step. At depth 0 the prompt is the only one."""
    prompt_tokens: int
    page_tokens: int
    tree_depth: int | None = None
    """The step at this depth is the last. It scores all of the prefix tree that is left below the beams."""
    tree_rows: int = 0
    """The most rows that this can take."""
    lane_rows: int = 0
    """The most of those that are below one beam, with its own."""
    takes_seats: bool = False
    """Whether its lanes have recurrent state. There are seats for the lanes of one search at a time."""

    @cached_property
    def lanes(self) -> int:
        return max(self.beams[: self.last_step + 1])

    @property
    def last_step(self) -> int:
        return self.tree_depth or len(self.beams) - 1

    @property
    def shared_pages(self) -> int:
        return self.prompt_tokens // self.page_tokens

    @property
    def lane_pages(self) -> int:
        return -(-self.positions // self.page_tokens) - self.shared_pages

    @property
    def positions(self) -> int:
        """That a lane's table must reach."""
        return self.prompt_tokens + self.last_step + max(self.lane_rows - 1, 0)

    @property
    def pages(self) -> int:
        return self.shared_pages + self.lanes * self.lane_pages

    @property
    def most_rows(self) -> int:
        return max(self.lanes, self.tree_rows)

    def window_lane_pages(self, size: WindowSize) -> int:
        """Of all its lanes, in the layers that hold only their window."""
        return self.lanes * min(self.lane_pages, size.row_pages)

    def rows(self, depth: int) -> int:
        return self.tree_rows if depth == self.tree_depth else self.beams[depth]


@dataclass(frozen=True)
class SearchPlanner:
    artifact: Artifact
    cache_pages: int
    routes: Routes
    window_pages: int = 0
    """As in `Capacity`."""

    def plan(self, beam: Beam, prompt_tokens: int, max_tokens: int, tree: PrefixTree | None) -> SearchPlan:
        """The quickest that the cache holds."""
        if tree:
            beams = [min(len(level.subtrees), beam.width) for level in tree.levels]
        else:
            ways = [self.artifact.graph.vocabulary] * (max_tokens - 1)
            beams = list(accumulate(ways, lambda alive, more: min(alive * more, beam.width), initial=1))
        plain = SearchPlan(beam, beams, prompt_tokens, self.artifact.page_tokens)
        if self.artifact.graph.recurrences:
            plain = self._seated(plain)
        plans = [plain, *(self._shortcuts(plain, tree) if tree and not self.artifact.graph.recurrences else ())]
        if not (held := [plan for plan in plans if not self._lack(plan)]):
            taken, there = (pages * plain.page_tokens for pages in self._lack(plain))
            raise ParameterError(
                "width",
                f"A beam of {beam.width} over {len(beams):,} new tokens takes {taken:,} "
                f"tokens of the KV cache, which has {there:,}. Ask for a narrower "
                "beam or fewer tokens, or deploy with beam.width or a larger batch.cache_tokens.",
            )
        return min(held, key=self._ms) if held[1:] else held[0]

    def _lack(self, plan: SearchPlan) -> tuple[int, ...]:
        """The pages that it takes and those that there are, of a pool that is too small. Empty if it fits."""
        pools = [(plan.pages, self.cache_pages)]
        if self.window_pages and (size := WindowSize.of(self.artifact)):
            pools.append((size.claim(plan.prompt_tokens) + plan.window_lane_pages(size), self.window_pages - 1))
        return next(((taken, there) for taken, there in pools if taken > there), ())

    def _seated(self, plan: SearchPlan) -> SearchPlan:
        if plan.lanes > (width := self.artifact.record.deployment.beam.width or 1):
            raise ParameterError(
                "width",
                f"Each beam of this model needs a recurrent state of its own, and the artifact has room for {width}. "
                f"Ask for a narrower beam, or deploy with beam.width={plan.beam.width}.",
            )
        return replace(plan, takes_seats=plan.lanes > 1)

    def _shortcuts(self, plain: SearchPlan, tree: PrefixTree) -> Iterator[SearchPlan]:
        """For each depth from which one step can take all that any beams may have below them."""
        # A search that outgrows the short context goes through prefill again at that depth.
        outgrown = (self.artifact.graph.short_context or maxsize) + 1 - plain.prompt_tokens
        first = outgrown + 1 if 0 < outgrown < len(plain.beams) else 1
        for depth, level in enumerate(tree.levels[first:-1], first):
            if (rows := sum(level.subtrees[: plain.beam.width])) <= self.routes.most_tree_rows:
                plan = replace(plain, tree_depth=depth, tree_rows=rows, lane_rows=level.subtrees[0])
                if plan.positions <= self.artifact.max_context:
                    yield plan

    def _ms(self, plan: SearchPlan) -> float:
        context, steps = plan.positions, plan.beams[1 : plan.tree_depth]
        last = self.routes.ms(0, context, [plan.tree_rows]) if plan.tree_depth else 0
        return sum(self.routes.ms(rows, context) for rows in steps) + last
