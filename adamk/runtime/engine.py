"""What `adamk.load` gives: greedy generation from text or token ids."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import InputError
from adamk.runtime.decoders import Decoder, Prefill
from adamk.runtime.detokenizer import Detokenizer, context_of
from adamk.runtime.eager.batch import Row
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.generation import FinishReason, Request, Token, generate_tokens
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.prompts import Prompt, checked_tokens, new_token_limit, prompt_tokens
from adamk.runtime.weights.sources import TokenizerSource

if TYPE_CHECKING:
    from adamk.runtime.ranks.group import RankGroup

_MAX_TOKENS = 128


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The new tokens, with the end token if there was one."""
    text: str | None
    """What the tokens add to a prompt of text, without special and end tokens. None where token ids were given and no
    tokenizer is at hand."""
    finish_reason: FinishReason
    """`stop` at an end token; `length` at `max_tokens` or the end of the context."""


@dataclass(frozen=True)
class Piece:
    """One token of a stream."""

    token_id: int
    text: str | None
    """What it adds to the text: nothing while a character is incomplete. None as in `Completion`."""
    finish_reason: FinishReason | None
    """Set on the last piece."""


class Engine:
    """Serves one call at a time; other threads wait. A new call ends any stream that is still open."""

    def __init__(
        self,
        artifact: Artifact,
        weights: Mapping[str, Tensor],
        cache: PagedCache,
        decoder: Decoder,
        tokenizers: TokenizerSource,
        end_tokens: Collection[int],
        notes: Sequence[str],
        rank_group: "RankGroup | None" = None,
    ) -> None:
        """With a `rank_group` of ranks, the graph, the weights and the cache are the first one's."""
        self.artifact = artifact
        self.graph = artifact.graph
        self.weights = weights
        self.cache = cache
        self.notes = tuple(notes)
        """What a user should know about this run, such as that the megakernel is not in use."""
        self.rank_group = rank_group
        self._decoder = decoder
        self.prefill: Prefill = rank_group or Interpreter(self.graph, weights, cache)
        self._tokenizers = tokenizers
        self._end_tokens = frozenset(end_tokens)
        self._row_pages = -(-artifact.max_context // cache.page_tokens)
        self._lock = threading.Lock()
        self._turn = 0  # Counts calls. The cache's pages belong to the latest.

    def close(self) -> None:
        """Ends the processes of the other GPUs, if there are any. So do dropping the engine and leaving Python."""
        if self.rank_group:
            self.rank_group.close()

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
        size = self.cache.pages // self._row_pages
        with self._lock:
            requests = [self._request(p, max_tokens, ignore_eos, chat, i % size) for i, p in enumerate(prompts)]
            self._turn += 1
            outputs: list[list[Token]] = [[] for _ in requests]
            for first in range(0, len(requests), size):
                for token in self._tokens(requests[first : first + size]):
                    outputs[first + token.request].append(token)
            texts = (
                self._detokenizer(prompt, request, chat) for prompt, request in zip(prompts, requests, strict=True)
            )
            return list(map(_completion, outputs, texts))

    def stream(
        self, prompt: Prompt, max_tokens: int = _MAX_TOKENS, *, ignore_eos: bool = False, chat: bool = False
    ) -> Iterator[Piece]:
        """As `generate`, token by token. Bad input raises here, not at the first piece."""
        with self._lock:
            request = self._request(prompt, max_tokens, ignore_eos, chat)
            return self._pieces(request, self._detokenizer(prompt, request, chat))

    def teacher_force(self, prompt_ids: Sequence[int], forced_ids: Sequence[int]) -> Tensor:
        """Prefills the prompt, then decodes each forced token. Gives float32 `[len(forced_ids), vocabulary]` logits."""
        with self._lock:
            row = self._request(prompt_ids, 1, ignore_eos=True, chat=False).prompt
            forced = checked_tokens(forced_ids, self.graph.vocabulary)
            if row.end + len(forced) > self.artifact.max_context:
                raise InputError(
                    f"{row.end:,} prompt tokens and {len(forced):,} forced ones exceed the artifact's context of "
                    f"{self.artifact.max_context:,}."
                )
            self._turn += 1
            self.prefill.forward([row])
            logits = torch.empty((len(forced), self.graph.vocabulary), dtype=torch.float32, device=self.cache.device)
            for step, token in enumerate(forced):
                if row.end + step == self.graph.short_context:
                    self.prefill.forward([Row([*row.tokens, *forced[:step]], 0, row.pages, following=1)])
                logits[step] = self._decoder.step([Row([token], row.end + step, row.pages)])[0]
            return logits

    def _request(self, prompt: Prompt, max_tokens: int, ignore_eos: bool, chat: bool, row: int = 0) -> Request:
        tokens = prompt_tokens(prompt, chat, self.artifact, self._tokenizers)
        limit = new_token_limit(max_tokens, len(tokens), self.artifact.max_context)
        pages = range(row * self._row_pages, (row + 1) * self._row_pages)
        return Request(
            Row(tokens, 0, pages), limit, () if ignore_eos else self._end_tokens | self._tokenizers.end_tokens
        )

    def _tokens(self, requests: Sequence[Request]) -> Iterator[Token]:
        return generate_tokens(requests, self.prefill, self._decoder, self.graph.short_context)

    def _detokenizer(self, prompt: Prompt, request: Request, chat: bool) -> Detokenizer | None:
        if (tokenizer := self._tokenizers.at_hand()) is None:
            return None
        continues = isinstance(prompt, str) and not chat
        return Detokenizer(tokenizer, context_of(tokenizer, request.prompt.tokens) if continues else ())

    def _pieces(self, request: Request, text: Detokenizer | None) -> Iterator[Piece]:
        tokens = self._tokens([request])
        with self._lock:
            self._turn = turn = self._turn + 1
        last = False
        while not last:
            with self._lock:  # Not across the yield: the reader may never come back.
                if self._turn != turn:
                    raise InputError("A later call on the engine ended this stream. Read one stream at a time.")
                token = next(tokens)
                last = token.finish_reason is not None
                piece = Piece(token.id, _text_of(token, text) if text else None, token.finish_reason)
            yield piece


def _text_of(token: Token, text: Detokenizer) -> str:
    return text.add(token.id, last=token.finish_reason is not None, is_end_token=token.finish_reason == "stop")


def _completion(tokens: Sequence[Token], text: Detokenizer | None) -> Completion:
    reason = tokens[-1].finish_reason
    assert reason is not None
    whole = "".join(_text_of(token, text) for token in tokens) if text else None
    return Completion([token.id for token in tokens], whole, reason)
