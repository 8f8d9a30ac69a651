"""What a server needs of the serving engine. It speaks in token ids.

```python
service = open_service(artifact, weights, device, Options())  # from adamk.runtime.serving
service.start(on_events, on_failure)
service.submit([Request("a", (1, 2, 3), max_tokens=12)])
service.drain(timeout_s=30)
service.close()
```
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from adamk.errors import InputError, UnavailableError
from adamk.scheduling.events import Admission, Event, FinishReason, Logprobs, Ranked, Statistics
from adamk.scheduling.limits import QUEUED_REQUESTS
from adamk.scheduling.parameters import MAX_LOGPROBS, Beam, ParameterError, Sampling
from adamk.scheduling.rows import CHUNK_TOKENS

if TYPE_CHECKING:
    from adamk.artifact.artifact import Artifact
    from adamk.catalogue.tree import PrefixTree
    from adamk.runtime.serving.grammar import Matcher
    from adamk.runtime.weights.sources import TokenizerSource

__all__ = [
    "MAX_LOGPROBS",
    "Admission",
    "Beam",
    "Event",
    "FinishReason",
    "Logprobs",
    "NotServingError",
    "Options",
    "ParameterError",
    "QueueFullError",
    "Ranked",
    "Request",
    "Sampling",
    "Service",
    "Statistics",
]


class QueueFullError(UnavailableError):
    """Too many requests wait already, for the queue's size or for `slo.ttft_ms`. The message states the limit."""

    def __init__(self, *message: object, busy_s: float = 0) -> None:
        super().__init__(*message)
        self.busy_s = busy_s
        """For so long, a prompt of the same length would be refused too, unless a request ends early."""


class NotServingError(UnavailableError):
    """The service has not started, is draining, or has failed."""


@dataclass(frozen=True)
class Options:
    max_queue: int = QUEUED_REQUESTS
    """Requests that may wait, beyond those that the batch has room for."""
    max_batch: int | None = None
    """Lowers the largest batch. None takes the artifact's. Its SLO may lower either."""
    cache_tokens: int | None = None
    """The KV pool's size. None takes the artifact's `batch.cache_tokens`, or else the largest batch at full context,
    and more for prefixes where memory allows."""
    prefix_reuse: bool = True
    chunk_tokens: int = CHUNK_TOKENS
    """The most prompt tokens in one pass of prefill."""
    cuda_graphs: bool = True
    stall_s: float = 60
    """A step that takes longer fails the service."""
    long_chunk_tokens: int | None = None
    """The most of one prompt in a pass while nothing decodes. None takes 4,096 where memory allows, unless
    `chunk_tokens` is changed."""

    def __post_init__(self) -> None:
        counts = "max_batch", "cache_tokens", "chunk_tokens", "long_chunk_tokens"
        for name, least in {"max_queue": 0, **dict.fromkeys(counts, 1)}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} must be {least} or more, not {value}.")
        if not self.stall_s > 0:
            raise InputError(f"stall_s must be above 0, not {self.stall_s}.")


@dataclass(frozen=True)
class Request:
    id: str
    """Unique among the open requests."""
    prompt: Sequence[int]
    max_tokens: int
    """Cut to what the context leaves."""
    sampling: Sampling = field(default_factory=Sampling)
    ignore_eos: bool = False
    stop_tokens: frozenset[int] = frozenset()
    """They end the request like the model's end tokens, even with `ignore_eos`. They do not cut `choices` short."""
    choices: Sequence[Sequence[int]] | PrefixTree | None = None
    """The output is one of these, so `max_tokens` and the context must hold the longest. It ends with `stop` on the
    choice's last token, which is part of the text; where a longer choice goes on from there, on an end token instead.

    `submit` builds a prefix tree of them. For a long list, pass one `PrefixTree.of(choices, service.end_tokens)`.
    """
    cache_scope: str = ""
    """Only requests with the same one reuse each other's prefixes. Give each of your own clients another."""
    conversation_scope: str | None = None
    """Within this scope, a prompt that starts with a whole earlier prompt and its reply also reuses their pages."""
    beam: Beam | None = None
    """With it the request has a single event, which holds `ranked`. `sampling` must be the default."""
    matcher: Matcher | None = None
    """The output follows this one's grammar, and uses it up. It ends with `stop` on the token after which nothing can
    come, or on one of the matcher's end tokens, even with `ignore_eos`."""
    received_s: float | None = field(default=None, compare=False)
    """By `time.perf_counter`, if that was before `submit`. `slo.ttft_ms` counts from then."""
    reading_ms: float = field(default=0, compare=False)
    """How much of the time since then any replica would have taken, as for tokenising."""


class Service(Protocol):
    """Every method may be called from any thread. Only `start`, `drain` and `close` block."""

    @property
    def artifact(self) -> Artifact: ...

    @property
    def tokenizers(self) -> TokenizerSource:
        """`require()` gives the checkpoint's tokenizer, and `at_hand()` the same or None."""

    @property
    def end_tokens(self) -> frozenset[int]: ...

    @property
    def notes(self) -> tuple[str, ...]:
        """What an operator should know, such as that the megakernel is not in use. Complete after `start`."""

    @property
    def failure(self) -> Exception | None:
        """Why the service has stopped for good: a kernel's timeout, a CUDA fault, a stalled step or a bug."""

    def start(
        self, on_events: Callable[[Sequence[Event]], None], on_failure: Callable[[Exception], None] | None = None
    ) -> None:
        """Returns after a real prefill and decode, or raises what went wrong.

        Both callbacks run on the service's threads and must return at once: hand over with `call_soon_threadsafe`.
        `on_events` gets all the events of a step together. `on_failure` is called once, after every open request has
        had its `error` event.

        On a GPU this also shortens the interpreter's switch interval, until `close`, so that a busy event loop cannot
        keep the next launch waiting for the GIL.
        """

    def submit(self, requests: Sequence[Request]) -> None:
        """Takes all of them or none. Raises `ParameterError`, `QueueFullError` or `NotServingError`."""

    def cancel(self, request: str) -> None:
        """Frees the request's pages and ends it with `cancelled`, unless it has ended. Tokens may still come first."""

    def statistics(self) -> Statistics: ...

    def drain(self, timeout_s: float | None = None) -> bool:
        """Refuses new requests and waits for the open ones. Says whether they all ended in time."""

    def close(self) -> None:
        """Cancels what is still open, and ends the service's threads."""
