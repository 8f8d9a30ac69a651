"""How many pages the layers with a sliding window need, for the plan and for the runtime."""

from dataclasses import dataclass, replace
from typing import Self

from adamk.artifact.artifact import Artifact
from adamk.artifact.kernel import WINDOW_ARGUMENT
from adamk.graph import Graph, cost
from adamk.scheduling.rows import CHUNK_TOKENS
from adamk.spec import Target

GONE = 0
"""In a table of window pages, it stands for those that were given back. No sequence has this page."""
STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class WindowSize:
    window: int
    """As `Graph.held_window`."""
    page_tokens: int
    max_context: int
    token_bytes: int = 0
    """In the layers that hold only that window."""
    lead: int = 0
    """The most drafted tokens that a sequence has in flight."""
    beam_width: int = 0
    beam_pages: int = 0
    """As in `Deployment`."""

    @classmethod
    def planned(cls, graph: Graph, target: Target) -> Self | None:
        """None if every layer keeps every token."""
        beam = target.beam_width or 0, target.beam_pages
        return cls._of(graph, target.page_tokens, target.max_context, max(target.tree_rows, default=0), *beam)

    @classmethod
    def of(cls, artifact: Artifact) -> Self | None:
        """Also None for an earlier release's kernels, which take one table."""
        if WINDOW_ARGUMENT not in artifact.kernels[0].arguments:
            return None
        deployment = artifact.record.deployment
        rows = max((info.batch for info in artifact.kernels if info.takes_trees), default=0)
        beam = deployment.beam.width or 0, deployment.beam_pages
        size = cls._of(artifact.graph, artifact.page_tokens, artifact.max_context, rows, *beam)
        # The chain kernel's drafts have only what is spare in the page that the steps in flight take anyway.
        spare = artifact.page_tokens - STEPS_IN_FLIGHT
        return replace(size, lead=spare) if size and artifact.record.chain_kernel else size

    @classmethod
    def _of(cls, graph: Graph, page_tokens: int, context: int, tree_rows: int, *beam: int) -> Self | None:
        if not (window := graph.held_window(context)):
            return None
        token_bytes = cost.window_token_bytes(graph, context)
        return cls(window, page_tokens, context, token_bytes, STEPS_IN_FLIGHT * tree_rows, *beam)

    @property
    def behind(self) -> int:
        """The earlier pages that a page's tokens see."""
        return self._pages(self.window - 1)

    @property
    def row_pages(self) -> int:
        """The most that a sequence holds as it decodes."""
        return self.behind + 1 + self._pages(STEPS_IN_FLIGHT + self.lead)

    def claim(self, positions: int) -> int:
        """The same, if it never has more positions."""
        return min(self.row_pages, self._pages(positions))

    def pool_pages(self, pages: int, rows: int, chunk_tokens: int = CHUNK_TOKENS) -> int:
        """Beside so many `pages` in the other layers. It is 0 where a pool of their own would save nothing.

        Pages beyond the batch's need are for cached prefixes, so those have every layer.
        """
        lanes = min(self.beam_pages, self.beam_width * self.row_pages)
        needed = 1 + rows * self.row_pages + self._pages(chunk_tokens) + lanes
        own = needed + max(pages - rows * self._pages(self.max_context) - self.beam_pages, 0)
        return own if own < pages else 0

    def saved_bytes(self, pages: int, rows: int, chunk_tokens: int = CHUNK_TOKENS) -> int:
        """Against a cache that has so many pages in every layer."""
        own = self.pool_pages(pages, rows, chunk_tokens) or pages
        return (pages - own) * self.page_tokens * self.token_bytes

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
