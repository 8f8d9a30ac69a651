"""Another engine in a process of its own, which answers calls: `python -m adamk.verify.engine_run DESCRIPTOR`."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from random import Random
from statistics import median

from adamk.artifact.artifact import Artifact
from adamk.artifact.store import open_artifact
from adamk.errors import AdamkError
from adamk.measure.clients import Clients
from adamk.measure.senders import vllm_sender
from adamk.runtime.plugins.launched import Launched
from adamk.scheduling.prediction.traffic import Outcome
from adamk.spec import Arrival

SENDERS = {"vllm": vllm_sender}
"""By the engines that can be given a stream of requests."""
_COMPARED_TOKENS, _TIMED_TOKENS, _TIMED_CONTEXT = 8, 128, 512
_SAMPLES, _FIRST_SAMPLES = 3, 15


@dataclass(frozen=True)
class Job:
    engine: str
    artifact: str
    model: str
    graphs: bool
    """Whether the engine has its CUDA graphs, in which no step can be compared."""
    cache_tokens: int | None = None
    """None lets the engine fill the card, as it does when it serves."""


def timed_shape(artifact: Artifact) -> tuple[int, int]:
    """The tokens of a timed prompt, and how many follow it."""
    tokens = min(_TIMED_TOKENS, artifact.max_context // 2)
    return first_prompt_tokens(artifact) - tokens, tokens


def first_prompt_tokens(artifact: Artifact) -> int:
    """Of the prompt whose first token is timed."""
    return min(_TIMED_CONTEXT, artifact.max_context - 1)


@dataclass(frozen=True)
class Session:
    """Its public methods are the calls."""

    engine: str
    artifact: Artifact
    launched: Launched

    def decode(self, batch: int) -> None:
        """Rows of unequal lengths cross a page's edge; then one of them goes to the end of the context."""
        context, page_tokens = self.artifact.max_context, self.artifact.page_tokens
        tokens = min(_COMPARED_TOKENS + batch, context // 2)  # Rows may join one step after another.
        room = context - tokens - 1
        lengths = [max(min(page_tokens * (1 + row % 3) - 3 - row // 3, room), 1) for row in range(batch)]
        self.launched.generate(self._prompts(lengths), tokens)
        self.launched.generate(self._prompts([max(room, 1), *lengths[1:]]), tokens)

    def token_ms(self, batch: int) -> float:
        """What the later tokens add to a call that stops at the first, so scheduling and sampling count too."""
        length, tokens = timed_shape(self.artifact)
        prompts = self._prompts([length] * batch)
        self._ms(prompts, tokens)
        return median(self._ms(prompts, tokens) - self._ms(prompts, 1) for _ in range(_SAMPLES)) / (tokens - 1)

    def first_token_ms(self) -> float:
        prompts = self._prompts([first_prompt_tokens(self.artifact)])
        self._ms(prompts, 1)
        return median(self._ms(prompts, 1) for _ in range(_FIRST_SAMPLES))

    def stream(self, arrivals: Sequence[Arrival], per_s: float) -> list[Outcome]:
        with SENDERS[self.engine](self.launched.llm) as send:
            clients = Clients(send, self.artifact.graph.vocabulary, self.artifact.largest_batch)
            return clients.at_rate(arrivals, per_s) or []

    def _prompts(self, lengths: list[int]) -> list[list[int]]:
        random = Random(0)
        return [random.choices(range(self.artifact.graph.vocabulary), k=length) for length in lengths]

    def _ms(self, prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        self.launched.generate(prompts, tokens)
        return (time.perf_counter() - start) * 1e3


@contextmanager
def open_session(job: Job) -> Iterator[Session]:
    artifact, launch = open_artifact(job.artifact), import_module(f"adamk.runtime.plugins.{job.engine}.launch").launch
    with launch(artifact, job.model, job.graphs, job.cache_tokens) as launched:
        yield Session(job.engine, artifact, launched)


def main(descriptor: str) -> None:
    """It gets a job and then calls, and answers each with a value or an error. It ends once its caller has."""
    with Connection(int(descriptor)) as caller, suppress(EOFError, ConnectionError):
        try:
            with open_session(caller.recv()) as session:
                caller.send(None)
                while True:
                    name, arguments = caller.recv()
                    caller.send(getattr(session, name)(*arguments))
        except AdamkError as error:
            caller.send(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
