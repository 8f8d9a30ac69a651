"""The one decode loop, which `generate`, `stream` and the server all turn: schedule, launch, wait, report.

It keeps the device fed, by launching a step before it handles the results of the last. A grammar's mask needs those
results, so such a step is queued in two parts: its pass of the model first, and its draw once the last has landed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from adamk.scheduling.events import Event, Logprobs
from adamk.scheduling.scheduler import Scheduler
from adamk.scheduling.steps import Step


class Pending(Protocol):
    """A step that has been queued."""

    @property
    def step(self) -> Step: ...

    def wait(self) -> tuple[Sequence[int], Sequence[Logprobs | None]]: ...


class Device(Protocol):
    """What the loop needs of an `Executor`."""

    depth: int

    def launch(self, step: Step) -> Pending: ...

    def launch_masked(self, step: Step) -> Callable[[], Pending]: ...


class EngineLoop:
    def __init__(self, scheduler: Scheduler, executor: Device, deliver: Callable[[Sequence[Event]], None]) -> None:
        self.scheduler = scheduler
        self._executor = executor
        self._deliver = deliver
        self._pending: deque[Pending] = deque()
        self._draw: Callable[[], Pending] | None = None
        self._events: list[Event] = []

    def cancel(self, request: str) -> None:
        self._events += self.scheduler.cancel(request)

    def turn(self) -> bool:
        """Launches what fits, and waits for the oldest step. False if there was none."""
        depth = self._executor.depth
        if self._draw and not self._pending:
            self._pending.append(self._draw())
            self._draw = None
        while len(self._pending) < depth and not self._draw and (step := self.scheduler.plan()):
            # Delivering wakes a thread that competes for the GIL, so a quick launch goes first.
            if step.rows or depth == 1:
                self.flush()
            if not self.scheduler.needs_masks(step):
                self._pending.append(self._executor.launch(step))
            elif self._pending:
                self._draw = self._executor.launch_masked(step)
            else:
                self._pending.append(self._executor.launch_masked(step)())
        self.flush()
        if not self._pending:
            return False
        oldest = self._pending.popleft()
        self._events += self.scheduler.land(oldest.step, *oldest.wait())
        return True

    def flush(self) -> None:
        """Delivers the last turn's events now, instead of in the next."""
        if self._events:
            events, self._events = self._events, []
            self._deliver(events)
