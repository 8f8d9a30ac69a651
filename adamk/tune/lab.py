"""All that tuning asks of a card, with the processes that search and compile for it. Only proven kernels are timed."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any, Protocol

from adamk.errors import CheckError, UnavailableError
from adamk.graph import Graph
from adamk.ir.schedule import Schedule
from adamk.passes.check import prove
from adamk.passes.codegen.build import compile_kernel
from adamk.spec import Deployment, Target
from adamk.tune.prefill import TimedPass


@dataclass(frozen=True)
class Trial:
    graph: Graph
    target: Target
    schedule: Schedule


class Card(Protocol):
    @property
    def compiler(self) -> Callable[[Trial], Any]:
        """Gives a trial's kernel. It runs in another process, so it and its result must pickle."""

    def measure(self, trial: Trial, kernel: Any, length: int) -> float:
        """A step's milliseconds with `length` tokens in every row, or CheckError if its logits are wrong."""

    def time_prefill(self, deployment: Deployment, context: int) -> Sequence[TimedPass]:
        """Passes of its model, at positions up to `context`."""

    def read_gb_s(self) -> float:
        """How fast a plain kernel reads the card's memory."""


def compile_trial(trial: Trial) -> Any:
    """The info and the cubin."""
    built = compile_kernel(trial.graph, [trial.schedule], trial.target)
    return built.info, built.cubin


@contextmanager
def workers() -> Iterator[Executor]:
    """One core is left to the process that feeds the card, whose stalls would pass for a slow kernel."""
    # A forked child could not use CUDA.
    pool = ProcessPoolExecutor(max(len(os.sched_getaffinity(0)) - 1, 2), get_context("spawn"), _stand_back)
    try:
        yield pool
    except BrokenExecutor:
        raise UnavailableError(
            "A worker process was killed, most likely for lack of memory. There is one for each core: use fewer, "
            "as in `taskset -c 0-3 adamk tune ...`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _stand_back() -> None:
    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool, without a traceback from each


@dataclass(frozen=True)
class Entry:
    trial: Trial
    kernel: Future[Any]


@dataclass(frozen=True)
class Discard:
    batch: int
    context: int
    choices: Mapping[str, int]
    reason: str


class Lab:
    def __init__(self, card: Card, pool: Executor) -> None:
        self.card, self.pool = card, pool
        self.discards: list[Discard] = []

    def enter(self, trial: Trial) -> Entry:
        """Starts to prove and compile it."""
        return Entry(trial, self.pool.submit(_prepare, self.card.compiler, trial))

    def measure(self, entry: Entry, length: int) -> float | None:
        """None if it failed, in which case it has joined `discards`."""
        try:
            return round(self.card.measure(entry.trial, entry.kernel.result(), length), 6)
        except CheckError as error:
            schedule = entry.trial.schedule
            self.discards.append(Discard(schedule.batch, length, schedule.choices, str(error)))
            return None


def _prepare(compiler: Callable[[Trial], Any], trial: Trial) -> Any:
    prove(trial.schedule, trial.graph, trial.target.gpu)
    try:
        return compiler(trial)
    except RuntimeError as error:
        raise CheckError(f"It did not compile: {str(error)[:500]}") from None
