"""What `adamk.load` gives: greedy generation and beam search, from text or token ids."""

import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.catalogue.build import OnProgress
from adamk.catalogue.catalogue import ItemTree
from adamk.catalogue.tree import PrefixTree
from adamk.errors import CheckError, InputError
from adamk.registry import obtain
from adamk.runtime.choices import Choices, ChoiceTrees
from adamk.runtime.detokenizer import Detokenizer, context_of
from adamk.runtime.model import Given, Model, open_model, with_draft
from adamk.runtime.prompts import Prompt, checked_tokens, new_token_limit, prompt_tokens
from adamk.runtime.serving.api import Beam, Event, Options, Ranked, Request
from adamk.runtime.serving.checks import checked_request, with_search
from adamk.runtime.serving.opening import (
    capacity_of,
    longest_pass,
    open_executor,
    plain_scheduler,
    planned_pages,
    planner_of,
    prefill_room,
    speculation_of,
)
from adamk.scheduling.loop import EngineLoop
from adamk.scheduling.sequences import CheckedRequest

FinishReason = Literal["stop", "length"]
_MAX_TOKENS = 128
_SEARCH_TOKENS = 16
"""Every beam takes pages for all its tokens, so free text is short unless the caller asks for more."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The new tokens, with the end token if there was one."""
    text: str | None
    """What the tokens add to a prompt of text, without special and end tokens. None where token ids were given and no
    tokenizer is at hand."""
    finish_reason: FinishReason
    """`stop` at an end token; `length` at `max_tokens` or the end of the context."""
    steps: int = field(default=0, compare=False)
    """The passes of the model after the prompt. Each gives one token, or with speculation several."""


@dataclass(frozen=True)
class Piece:
    """One token of a stream."""

    token_id: int
    text: str | None
    """What it adds to the text: nothing while a character is incomplete. None as in `Completion`."""
    finish_reason: FinishReason | None
    """Set on the last piece."""


@dataclass(frozen=True)
class RankedItem:
    """One output of a beam search."""

    token_ids: list[int]
    """Without an end token."""
    text: str | None
    """As in `Completion`, but a choice's text has the names of its special tokens."""
    score: float
    """The sum of its tokens' log probabilities. An end token counts in free text, and where a choice starts another."""
    finish_reason: FinishReason
    item_ids: list[str] = field(default_factory=list)
    """The ids that a catalogue gives the item."""
    steps: int = field(default=0, compare=False)
    """The steps that the whole search took after the prompt."""


class Engine:
    """Serves one call at a time; other threads wait. A new call ends any stream that is still open."""

    def __init__(self, model: Model, cuda_graphs: bool) -> None:
        self.artifact = artifact = model.artifact
        self.graph = artifact.graph
        self.weights = model.weights
        self.notes = model.notes
        """What a user should know about this run, such as that the megakernel is not in use."""
        rows = artifact.largest_batch
        pages, on_gpu = planned_pages(artifact, rows), model.device.type == "cuda"
        room = prefill_room(model, rows, pages)
        chunk_tokens = longest_pass(artifact, Options(), rows, room) if on_gpu else Options.chunk_tokens
        capacity = capacity_of(artifact, pages, rows, chunk_tokens, room)
        # A CPU has no shapes to keep fixed, and gives transformers' bits if a prompt is one pass.
        if not (on_gpu or capacity.window_pages):
            capacity = replace(capacity, chunk_tokens=rows * artifact.max_context)
        self.executor = open_executor(model, capacity, cuda_graphs)
        self.runner = self.executor.runner
        self._speculation = speculation_of(self.executor)
        self._model = model
        self._choices = ChoiceTrees(model)
        self._lock = threading.Lock()
        self._turn = 0  # Counts calls. The cache's pages belong to the latest.

    def close(self) -> None:
        """Ends the processes of the other GPUs, if there are any. So do dropping the engine and leaving Python."""
        if self._model.group:
            self._model.group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompt: Prompt, max_tokens: int = _MAX_TOKENS, *, ignore_eos: bool = False, chat: bool = False
    ) -> Completion:
        """Continues text or token ids. With `chat`, the text goes into the chat template as a user's message."""
        return self.generate_batch([prompt], max_tokens, ignore_eos=ignore_eos, chat=chat)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], max_tokens: int = _MAX_TOKENS, *, ignore_eos: bool = False, chat: bool = False
    ) -> list[Completion]:
        """As `generate` for each prompt, decoding as many at once as the artifact's largest batch holds."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts. For a single one, call generate.")
        with self._lock:
            requests = [self._request(p, max_tokens, ignore_eos, chat, str(i)) for i, p in enumerate(prompts)]
            self._turn += 1
            steps = Counter[str]()
            texts = [self._detokenizer(prompt, it, chat) for prompt, it in zip(prompts, requests, strict=True)]
            pieces: dict[str, list[Piece]] = {request.id: [] for request in requests}
            for event in self._events(requests):
                pieces[event.request].append(_piece(event, texts[int(event.request)]))
                steps[event.request] += not event.same_step
            return [_completion(own, steps[name] - 1) for name, own in pieces.items()]

    def stream(
        self, prompt: Prompt, max_tokens: int = _MAX_TOKENS, *, ignore_eos: bool = False, chat: bool = False
    ) -> Iterator[Piece]:
        """As `generate`, token by token. Bad input raises here, not at the first piece."""
        with self._lock:
            request = self._request(prompt, max_tokens, ignore_eos, chat)
            return self._pieces(request, self._detokenizer(prompt, request, chat))

    def beam_search(
        self,
        prompt: Prompt,
        width: int,
        *,
        choices: Choices | PrefixTree | None = None,
        max_tokens: int | None = None,
        length_penalty: float = 0,
        ignore_eos: bool = False,
        chat: bool = False,
    ) -> list[RankedItem]:
        """The `width` likeliest outputs that a beam of that width finds, best first. There may be fewer.

        `choices` restricts them to a list of texts or of token ids, to a catalogue's file, or to the artifact's
        catalogue of that name. `max_tokens` is by default the longest choice's, or 16 for free text.
        """
        with self._lock:
            beam, tokenizers = Beam(width, length_penalty), self._model.tokenizers
            tokens = prompt_tokens(prompt, chat, self.artifact, tokenizers)
            tree = choices if isinstance(choices, PrefixTree | None) else self._choices.of(choices, not chat)
            if max_tokens is None:
                max_tokens = tree.depth if tree else _SEARCH_TOKENS
            asked = Request("", tokens, max_tokens, ignore_eos=ignore_eos, choices=tree)
            request = checked_request(asked, self.artifact, self._model.end_tokens | tokenizers.end_tokens)
            request = with_search(request, beam, planner_of(self.executor))
            self._turn += 1
            (event,) = self._events([request])
        items: dict[object, RankedItem] = {}
        for ranked in event.ranked:
            text = self._text(ranked, prompt, request, chat)
            ids = tree.ids(ranked.token_ids) if isinstance(tree, ItemTree) else []
            item = RankedItem(list(ranked.token_ids), text, ranked.score, ranked.finish_reason, ids, event.steps)
            # At the start of a text, some tokenizers can spell one choice in two ways.
            items.setdefault((text, *ids) if tree and chat else ranked.token_ids, item)
        return list(items.values())

    def choice_tree(self, choices: Choices, *, chat: bool = False, on_progress: OnProgress | None = None) -> PrefixTree:
        """What `beam_search` makes of its `choices`, and takes in their place.

        While a file's tree is being built, `on_progress` gets the share of it that has been read.
        """
        with self._lock:
            return self._choices.of(choices, not chat, on_progress)

    def teacher_force(self, prompt_ids: Sequence[int], forced_ids: Sequence[int]) -> Tensor:
        """Prefills the prompt, then decodes each forced token. Gives float32 `[len(forced_ids), vocabulary]` logits."""
        with self._lock:
            prompt = self._request(prompt_ids, 1, ignore_eos=True, chat=False).prompt
            forced = checked_tokens(forced_ids, self.graph.vocabulary)
            if len(prompt) + len(forced) > self.artifact.max_context:
                raise InputError(
                    f"{len(prompt):,} prompt tokens and {len(forced):,} forced ones exceed the artifact's context of "
                    f"{self.artifact.max_context:,}."
                )
            self._turn += 1
            with _current(self._model.device):
                return self.runner.force(prompt, forced)[0]

    def _request(self, prompt: Prompt, max_tokens: int, ignore_eos: bool, chat: bool, name: str = "") -> CheckedRequest:
        tokens = prompt_tokens(prompt, chat, self.artifact, self._model.tokenizers)
        limit = new_token_limit(max_tokens, len(tokens), self.artifact.max_context)
        ends = frozenset() if ignore_eos else self._model.end_tokens | self._model.tokenizers.end_tokens
        return CheckedRequest(name, tokens, limit, end_tokens=ends)

    def _detokenizer(self, prompt: Prompt, request: CheckedRequest, chat: bool) -> Detokenizer | None:
        if (tokenizer := self._model.tokenizers.at_hand()) is None:
            return None
        continues = (isinstance(prompt, str) or request.tree) and not chat
        context = context_of(tokenizer, request.prompt) if continues else ()
        return Detokenizer(tokenizer.literal if request.tree else tokenizer, context)

    def _text(self, ranked: Ranked, prompt: Prompt, request: CheckedRequest, chat: bool) -> str | None:
        if (text := self._detokenizer(prompt, request, chat)) is None:
            return None
        return "".join(text.add(token, at == len(ranked.token_ids)) for at, token in enumerate(ranked.token_ids, 1))

    def _events(self, requests: Sequence[CheckedRequest]) -> Iterator[Event]:
        events = deque[Event]()
        scheduler = plain_scheduler(self.runner, self._speculation, self.executor.launcher.routes)
        loop = EngineLoop(scheduler, self.executor, events.extend)
        for request in requests:
            loop.scheduler.add(request)
        while self._advance(loop):
            while events:
                if (event := events.popleft()).error:
                    raise CheckError(event.error)
                yield event

    def _advance(self, loop: EngineLoop) -> bool:
        try:
            with _current(self._model.device):
                busy = loop.turn()
        except CheckError:
            for kernel in self.runner.kernels.values():
                kernel.reset()  # A fault would otherwise fail every later call, too.
            raise
        if self._model.group:
            self._model.group.followers.check()
        loop.flush()
        return busy

    def _pieces(self, request: CheckedRequest, text: Detokenizer | None) -> Iterator[Piece]:
        events = self._events([request])
        with self._lock:
            self._turn = turn = self._turn + 1
        last = False
        while not last:
            with self._lock:  # Not across the yield: the reader may never come back.
                if self._turn != turn:
                    raise InputError("A later call on the engine ended this stream. Read one stream at a time.")
                piece = _piece(next(events), text)
                last = piece.finish_reason is not None
            yield piece


def load(
    artifact: str | Path | Artifact,
    weights: Given = None,
    device: str | torch.device = "cuda",
    cuda_graphs: bool = True,
) -> Engine:
    """Makes an engine for an artifact, given as a folder or as a digest in the local store.

    `weights` is a checkpoint folder, "random", or tensors by name. Without it they come from the folder that the
    artifact was built from, else from the model hub. `device` is "cuda", "cuda:N", or "cpu", which runs the artifact's
    graph with PyTorch and leaves the megakernel out. An artifact for several GPUs takes that card and the next ones,
    and starts a process for each of the others. Capturing prefill in CUDA graphs pays from the second prompt on.
    """
    artifact = artifact if isinstance(artifact, Artifact) else obtain(artifact)
    if isinstance(weights, Mapping) and artifact.record.deployment.model.adapter:
        raise InputError(
            "The artifact has a model.adapter, and nothing shows whether the given tensors have it merged already. "
            "Give the base model's folder, or give merged tensors to an artifact without an adapter."
        )
    model = with_draft(open_model(artifact, weights, device))
    with _current(model.device):
        return Engine(model, cuda_graphs)


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Events and CUDA graphs go to the current card, which the caller may have set to another."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _piece(event: Event, text: Detokenizer | None) -> Piece:
    assert event.token is not None
    reason: FinishReason | None = event.finish_reason and ("stop" if event.is_end_token else "length")
    return Piece(event.token, text.add(event.token, reason is not None, event.is_end_token) if text else None, reason)


def _completion(pieces: Sequence[Piece], steps: int) -> Completion:
    last = pieces[-1]
    assert last.finish_reason is not None
    text = None if last.text is None else "".join(piece.text or "" for piece in pieces)
    return Completion([piece.token_id for piece in pieces], text, last.finish_reason, steps)
