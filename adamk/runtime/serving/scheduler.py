"""Decides what the device does next, and turns what comes back into events. It touches no tensor.

Work is planned before earlier work has come back. So a request that has just ended may be in one more step: its token
there is dropped, and its pages can go to another at once, because the device runs work in order.
"""

import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from adamk.runtime.decoders import NOT_FINITE
from adamk.runtime.eager.batch import Row
from adamk.runtime.serving.admission import BatchLimit
from adamk.runtime.serving.api import Admission, Event, FinishReason, Logprobs, Statistics
from adamk.runtime.serving.pages import Conversations, PagePool, page_keys
from adamk.runtime.serving.requests import Job, Order

_NOT_FINITE = (
    "The logits for new token {} are not finite. Either the weights hold NaN or infinity, or a value overflowed: "
    "fp16 ends at 65,504, so build such a model with model.dtype=bf16."
)


@dataclass(frozen=True)
class Work:
    """A pass of prefill over `rows`, or without rows a decode step."""

    jobs: Sequence[Job]
    """Those that get a token. In prefill they own the first rows, and one more row may hold part of a prompt."""
    rows: Sequence[Row] = ()


class Scheduler:
    """First come, first served. A request is given all the pages that it may need, so none is ever preempted."""

    def __init__(
        self,
        pool: PagePool,
        page_tokens: int,
        limit: BatchLimit,
        chunk_tokens: int,
        reuse: bool,
        short_context: int | None = None,
    ) -> None:
        """A sequence that outgrows `short_context` goes through prefill again, as `Graph.short_context` asks."""
        self._pool = pool
        self._short_context = short_context or sys.maxsize
        self._conversations = Conversations(page_tokens, pool.pages)
        self._page_tokens = page_tokens
        self._limit = limit
        self._chunk_tokens = chunk_tokens
        self._reuse = reuse
        self._jobs: dict[str, Job] = {}
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._free_slots = list(reversed(range(limit.rows)))
        self._just_prefilled = False
        self._prompt_tokens = self._cached_tokens = self._generated = self._chunks = self._non_finite = 0

    def add(self, order: Order) -> None:
        self._waiting.append(self._job(order, self._reuse))

    def cancel(self, request: str) -> list[Event]:
        if (job := self._jobs.get(request)) is None:
            return []
        self._end(job)
        return [Event(request, None, "cancelled")]

    def plan(self) -> Work | None:
        """The caller must launch what this gives. Prefill and decode take turns while both have work."""
        decoding = [job for job in self._running if self._can_decode(job)]
        work = None if decoding and self._just_prefilled else self._plan_prefill()
        self._just_prefilled = work is not None
        if work is None and decoding:
            work = Work(decoding)
        for job in work.jobs if work else ():
            job.launched += 1
        return work

    def land(self, work: Work, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> list[Event]:
        events = []
        for job, token, reported in zip(work.jobs, tokens, logprobs, strict=True):
            if token == NOT_FINITE:
                events += self._fail(job)
            elif not job.ended:
                events.append(self._append(job, token, reported))
        return events

    def statistics(self) -> Statistics:
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting),
            batch_limit=self._limit.rows,
            pages=self._pool.pages,
            pages_used=self._pool.used,
            pages_cached=self._pool.cached,
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=self._cached_tokens,
            generated_tokens=self._generated,
            prefill_chunks=self._chunks,
            non_finite=self._non_finite,
        )

    def _job(self, order: Order, shares_pages: bool, tokens: Sequence[int] = (), node: int = 0) -> Job:
        context = [*order.prompt, *tokens]
        job = Job(order, shares_pages, context, launched=len(tokens), tokens=list(tokens), node=node)
        if shares_pages:
            if order.conversation_scope is not None:
                job.keys = self._conversations.find(self._scope(job, order.conversation_scope), context)
            job.keys = self._keys(job, context)
        self._jobs[order.id] = job
        return job

    def _scope(self, job: Job, name: str) -> tuple[str, bool]:
        """The same tokens give other pages in a long sequence."""
        return name, len(job.context) > self._short_context

    def _keys(self, job: Job, tokens: Sequence[int]) -> list[bytes]:
        """Those that the job has, and its own for the further whole pages."""
        own = page_keys(tokens, self._page_tokens, self._scope(job, job.order.cache_scope))
        return [*job.keys, *own[len(job.keys) :]]

    def _can_decode(self, job: Job) -> bool:
        outgrown = len(job.context) <= self._short_context < job.length
        return job.prefilled == len(job.context) and job.launched < job.order.max_tokens and not outgrown

    def _plan_prefill(self) -> Work | None:
        jobs, rows, room = [], [], self._chunk_tokens
        # Only the newest can be part way through its prompt.
        newest = self._running[-1] if self._running else None
        job = newest if newest and newest.prefilled < len(newest.context) else self._admit()
        while job:
            end = min(job.prefilled + room, len(job.context))
            row = Row(job.context[job.prefilled : end], job.prefilled, job.pages, len(job.context) - end)
            rows.append(row)
            whole = slice(row.start // self._page_tokens, row.end // self._page_tokens)
            self._pool.publish(job.pages[whole], job.keys[whole])
            job.prefilled, room = row.end, room - len(row.tokens)
            if not row.following:
                jobs.append(job)
            job = self._admit() if room else None
        self._chunks += bool(rows)
        return Work(jobs, rows) if rows else None

    def _admit(self) -> Job | None:
        if not self._waiting or not self._free_slots:
            return None
        job = self._waiting[0]
        order = job.order
        longest = max(other.order.longest for other in (job, *self._running))
        if not self._limit.allows(len(self._running) + 1, longest):
            return None
        # The prompt's last token is always computed: its logits are not cached.
        reusable = job.keys[: (len(job.context) - 1) // self._page_tokens]
        if (taken := self._pool.take(-(-order.longest // self._page_tokens), reusable)) is None:
            return None
        job.pages, found = taken
        job.prefilled = found * self._page_tokens
        job.slot = self._free_slots.pop()
        job.admission = Admission(time.perf_counter() - order.submitted, job.prefilled)
        self._running.append(self._waiting.popleft())
        return job

    def _append(self, job: Job, token: int, logprobs: Logprobs | None) -> Event:
        order = job.order
        admission = None if job.tokens else job.admission
        if admission:
            self._prompt_tokens += len(order.prompt)
            self._cached_tokens += admission.cached_tokens
        self._generated += 1
        job.tokens.append(token)
        is_end = complete = token in order.end_tokens
        if order.tree:
            job.node = order.tree.child(job.node, token)
            complete |= order.tree.is_leaf(job.node)
        reason: FinishReason | None = "stop" if complete else "length" if len(job.tokens) == order.max_tokens else None
        if reason:
            self._end(job)
            if job.shares_pages and order.conversation_scope is not None:
                # A chat template may end the reply with another token than the model did.
                reply = job.tokens[:-1] if is_end and job.tokens[:-1] else job.tokens
                self._conversations.add(self._scope(job, order.conversation_scope), [*order.prompt, *reply], job.keys)
        elif len(order.prompt) + len(job.tokens) == self._short_context + 1:
            self._end(job)
            self._waiting.appendleft(self._job(order, job.shares_pages, job.tokens, job.node))
        return Event(order.id, token, reason, is_end, logprobs, admission)

    def _fail(self, job: Job) -> list[Event]:
        in_prefill = len(job.order.prompt) + len(job.tokens) == len(job.context)
        if in_prefill:  # Even if it has been cancelled: others must not inherit what may be NaN.
            self._pool.withdraw(job.pages)
        if job.ended:
            return []
        self._end(job)
        if in_prefill and job.admission and job.admission.cached_tokens:
            # The fault may lie in pages that another request had only begun to fill.
            self._waiting.appendleft(self._job(job.order, False, job.tokens, job.node))
            return []
        self._non_finite += 1
        return [Event(job.order.id, None, "error", error=_NOT_FINITE.format(len(job.tokens) + 1))]

    def _end(self, job: Job) -> None:
        job.ended = True
        del self._jobs[job.order.id]
        if job.admission is None:
            return self._waiting.remove(job)
        cached = len(job.order.prompt) + len(job.tokens) - 1
        if job.shares_pages and cached // self._page_tokens > len(job.keys):  # for the next turn of a chat
            job.keys = self._keys(job, [*job.order.prompt, *job.tokens[:-1]])
            self._pool.publish(job.pages, job.keys)
        self._running.remove(job)
        self._free_slots.append(job.slot)
        self._pool.release(job.pages)
