"""The beams of one search, on the device. Every shape comes from the plan, so nothing here waits for the device.

A beam that is not alive has a score of minus infinity, and its row is idle. The living ones come first.
"""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from adamk.artifact.kernel import NOT_FINITE
from adamk.runtime.device.beam_choice import Allowed, FusedChoice
from adamk.runtime.device.megakernel import Tree
from adamk.runtime.device.streams import upload
from adamk.runtime.runner import ModelRunner, StepInputs
from adamk.scheduling.beam_ranking import Candidate, Path
from adamk.scheduling.rows import Row
from adamk.scheduling.sequences import CheckedRequest


class Frontier:
    def __init__(
        self,
        request: CheckedRequest,
        pages: Sequence[Sequence[int]],
        nodes: Tensor | None,
        runner: ModelRunner,
        seat: int = 0,
    ) -> None:
        """`nodes` are those of the request's prefix tree, and `pages` as `PagedCache.tables` gives them.

        The prompt is queued, into `seat` and the first pages.
        """
        assert request.search
        self._plan = plan = request.search
        self._tree, self._tree_nodes, self._runner = request.tree, nodes, runner
        self._device = device = runner.cache.device
        tables = np.zeros((plan.lanes, len(pages), runner.row_pages), dtype=np.int32)
        for table, own in enumerate(pages):
            tables[:, table, : plan.shared_pages] = own[: plan.shared_pages]
            lanes = np.array(own[plan.shared_pages :]).reshape(plan.lanes, plan.lane_pages)
            tables[:, table, plan.shared_pages :][:, : plan.lane_pages] = lanes
        self._host_lanes, self._lanes = tables, upload(tables, device)
        # With recurrent state, the other lanes have the seats after the batch's.
        self._recurrent = runner.cache.recurrent
        self._host_seats = [seat, *range(runner.capacity.rows, runner.capacity.rows + plan.lanes - 1)]
        self._seats = upload(np.array(self._host_seats, dtype=np.int32), device) if self._recurrent else None
        ends = sorted(token for token in request.end_tokens if 0 <= token < runner.artifact.graph.vocabulary)
        self._end_tokens = upload(np.array(ends, dtype=np.int64), device) if ends else None

        self._depth = 0
        self._scores = torch.zeros(1, dtype=torch.float32, device=device)
        self._parents, self._tokens, self._nodes = torch.zeros((3, 1), dtype=torch.int64, device=device)
        self._tables = self._lanes[:1]
        self._scored: Tensor | None = None  # in a step with a tree, each row's node
        if plan.lanes > 1 and (tail := plan.prompt_tokens % plan.page_tokens):
            for table, first in enumerate(self._lanes[:, :, plan.shared_pages].unbind(1)):
                runner.copy_pages(first[:1], first[1:], range(tail), table)

    def replay(self, beams: Sequence[Path]) -> Tensor:
        """Takes up the beams of an earlier attempt, and gives their logits. Each goes through prefill alone."""
        runner, tree, logits = self._runner, self._tree, []
        self._inherit_states(self._parents.expand(len(beams)), self._plan.prompt_tokens)
        for beam, table, seat in zip(beams, self._host_lanes[:, 0].tolist(), self._host_seats, strict=False):
            for chunk in runner.chunks(Row(beam.tokens, self._plan.prompt_tokens, table, seat=seat)):
                last = runner.prefill.forward([chunk])
            logits.append(last.clone())
        nodes = [reduce(tree.child, beam.tokens, 0) if tree else 0 for beam in beams]
        self._depth, self._tables = len(beams[0].tokens), self._lanes[: len(beams)]
        self._nodes = upload(np.array(nodes, dtype=np.int64), self._device)
        self._scores = upload(np.array([beam.score for beam in beams], dtype=np.float32), self._device)
        return torch.cat(logits)

    def inputs(self) -> StepInputs:
        """Moves each beam's cache into its row's lane, and gives the rows of the next step."""
        position = self._plan.prompt_tokens + self._depth - 1
        self._follow_parents(position)
        if self._depth == self._plan.tree_depth:
            return self._rest_of_tree(position)
        lengths, seats = (
            (self._scores > -torch.inf).int() * (position + 1),
            self._inherit_states(self._parents, position),
        )
        return StepInputs(self._tokens.int(), lengths, self._tables.flatten(1), None, seats)

    def advance(self, logits: Tensor, chosen: Tensor | None = None) -> list[Tensor]:
        """Takes a step's logits, and a kernel's `next_tokens`. Gives what `candidates_of` reads, for each depth."""
        if fused := self._runner.beam_choice:
            choose = partial(self._choose_fused, fused, logits.contiguous(), chosen)
        else:
            logprobs = logits.log_softmax(-1)
            broken = ~logprobs.sum(-1).isfinite()
            choose = partial(self._choose, logprobs, broken if chosen is None else broken | (chosen == NOT_FINITE))
        if self._scored is None:
            return [choose(None)]
        # The beams are chosen depth by depth all the same, so the result does not depend on the route.
        return [
            choose((self._nodes[:, None] == self._scored).int().argmax(1))
            for _ in range(self._depth, len(self._plan.beams))
        ]

    def _follow_parents(self, position: int) -> None:
        """A beam refers to its parent's full pages, which nothing writes again, and copies the one that is not full."""
        plan = self._plan
        page, filled = divmod(position, plan.page_tokens)
        tables = self._lanes[: len(self._parents)]
        if page > plan.shared_pages:
            tables = torch.cat((self._tables[self._parents, :, :page], tables[:, :, page:]), dim=2)
        slots = range(max(plan.prompt_tokens - page * plan.page_tokens, 0), filled)
        if slots and plan.lanes > 1:
            for table in range(tables.shape[1]):
                self._runner.copy_pages(self._lanes[self._parents, table, page], tables[:, table, page], slots, table)
        self._tables = tables

    def _inherit_states(self, parents: Tensor, position: int) -> Tensor | None:
        """Each beam copies its parent's recurrent state. Gives their seats."""
        if not self._recurrent or self._seats is None:
            return None
        if self._plan.lanes > 1:
            self._runner.copy_states(self._seats[parents], self._seats[: len(parents)], position)
        return self._seats[: len(parents)]

    def _rest_of_tree(self, position: int) -> StepInputs:
        """A row for each beam, and for each node below it that has children. They use their beam's table."""
        assert self._tree_nodes is not None
        count, alive = self._plan.tree_rows, self._scores > -torch.inf
        rows = torch.arange(count, device=self._device)
        # One more column takes whatever is no row.
        columns = torch.zeros((4, count + 1), dtype=torch.int64, device=self._device)
        nodes, beams, lengths, ancestors = columns[:, :count]
        own = torch.stack((self._nodes, rows[: len(alive)], torch.full_like(self._nodes, position + 1)))
        columns[:3, : len(alive)] = own * alive
        for below, depth in enumerate(range(self._depth, len(self._plan.beams) - 1), 1):
            children, real = self._children(nodes, depth)
            real &= (lengths == position + below)[:, None] & (self._tree_nodes[children, 2] > 0)
            places = torch.where(real, (lengths > 0).sum() + real.flatten().cumsum(0).view_as(real) - 1, count)
            inherited = torch.stack((beams, lengths + 1, ancestors | torch.ones_like(rows) << rows))
            columns[:, places] = torch.cat((children[None], inherited[:, :, None].expand(-1, *children.shape)))
        slots = position + (beams[:, None] == beams).tril(-1).sum(1)
        self._scored = nodes
        tables = self._tables[beams].flatten(1)
        return StepInputs(self._tree_nodes[nodes, 0], lengths.int(), tables, Tree(ancestors, slots.int()))

    def _children(self, nodes: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """A row of nodes for each of `nodes`, padded with the root, and which of them are no padding."""
        assert self._tree and self._tree_nodes is not None
        _, first, count = self._tree_nodes[nodes].unbind(1)
        offsets = torch.arange(self._tree.levels[depth].widest, device=self._device)
        real = offsets < count[:, None]
        return (first[:, None] + offsets) * real, real

    def _choose_fused(self, fused: FusedChoice, logits: Tensor, chosen: Tensor | None, rows: Tensor | None) -> Tensor:
        """As `_choose`."""
        columns = self._tree.levels[self._depth].widest if self._tree else logits.shape[1]
        allowed = Allowed(self._tree_nodes, self._end_tokens, columns)
        totals = fused.totals(logits, chosen, rows, self._scores, self._nodes, allowed)
        kept = sum(self._plan.beams[self._depth + 1 :][:1])
        candidates, beams = fused.choose(*self._top(totals), self._nodes, allowed, kept)
        self._depth += 1
        self._parents, self._tokens, self._nodes, self._scores = beams
        return candidates

    def _choose(self, logprobs: Tensor, broken: Tensor, rows: Tensor | None) -> Tensor:
        """Goes one token deeper. `rows` says which of `logprobs` is each beam's, where that is not its own number."""
        rows = torch.arange(len(logprobs), device=self._device) if rows is None else rows
        alive, following = self._scores > -torch.inf, self._plan.beams[self._depth + 1 :][:1]
        best = self._best_in_text if self._tree is None else self._best_in_tree
        scores, parents, tokens, nodes, ends = best(logprobs, alive, rows)
        scores = scores.masked_fill((broken[rows] & alive).any(), torch.nan)
        self._depth += 1
        if following:
            going = ~ends & (scores > -torch.inf)
            kept = going.int().argsort(descending=True, stable=True)[: following[0]]
            self._parents, self._tokens, self._nodes = torch.stack((parents, tokens, nodes))[:, kept]
            self._scores = scores.masked_fill(~going, -torch.inf)[kept]
        else:
            ends = torch.ones_like(ends)
        return torch.stack((parents, tokens, ends.long(), scores.view(torch.int32).long()))

    def _best_in_tree(self, logprobs: Tensor, alive: Tensor, rows: Tensor) -> Sequence[Tensor]:
        assert self._tree_nodes is not None
        children, real = self._children(self._nodes, self._depth)
        tokens = self._tree_nodes[children, 0].long()
        totals = torch.where(real & alive[:, None], logprobs[rows[:, None], tokens] + self._scores[:, None], -torch.inf)
        if self._end_tokens is not None and len(self._end_tokens) > 1:
            is_end = real & (tokens[:, :, None] == self._end_tokens).any(2)
            totals = torch.where(is_end, _only_best(totals.masked_fill(~is_end, -torch.inf)), totals)
        scores, places = self._top(totals)
        nodes = children.flatten()[places]
        return scores, places // totals.shape[1], tokens.flatten()[places], nodes, self._tree_nodes[nodes, 2] == 0

    def _best_in_text(self, logprobs: Tensor, alive: Tensor, rows: Tensor) -> Sequence[Tensor]:
        """Free text has a row for each beam, in their order."""
        totals = logprobs.add_(self._scores[:, None]).masked_fill_(~alive[:, None], -torch.inf)
        if self._end_tokens is not None and len(self._end_tokens) > 1:
            totals[:, self._end_tokens] = _only_best(totals[:, self._end_tokens])
        scores, places = self._top(totals)
        tokens = places % totals.shape[1]
        ends = tokens < 0 if self._end_tokens is None else (tokens[:, None] == self._end_tokens).any(1)
        return scores, places // totals.shape[1], tokens, torch.zeros_like(tokens), ends

    def _top(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Twice the width, as some may end. At the last depth all do, and only the first `width` count."""
        count = self._plan.beam.width * (2 if self._depth + 1 < len(self._plan.beams) else 1)
        scores, places = totals.flatten().topk(min(count, totals.numel()))
        return scores, places


def _only_best(totals: Tensor) -> Tensor:
    """Of each row. A beam's several end tokens would all give the same output."""
    best, places = totals.max(1, keepdim=True)
    return torch.full_like(totals, -torch.inf).scatter_(1, places, best)


def candidates_of(words: Tensor) -> list[Candidate]:
    """From one result of `Frontier.advance`, once it is on the host."""
    parents, tokens, ends, scores = words
    columns = parents, tokens, ends.bool(), scores.int().view(torch.float32)
    return list(map(Candidate._make, zip(*(column.tolist() for column in columns), strict=True)))
