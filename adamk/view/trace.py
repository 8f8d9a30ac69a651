"""One decode step as a traced kernel timed it: in a few figures, and as JSON for Perfetto."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from adamk.artifact.artifact import Artifact
from adamk.artifact.encoding import decode
from adamk.errors import CheckError, InputError
from adamk.view.schedules import Run, Schedule, read_schedules

PARTS = ("wait", "work", "finish")
"""Of a phase on one SM: until it has its input, until it has its sums, and until it enters the next phase."""

_WRAP = 1 << 32
_PROCESS = 1
_FIRST_THREAD = 100
"""SM 0's. Perfetto takes thread 0 for the idle task, and the one with its process's number for the main thread."""


@dataclass(frozen=True)
class Subject:
    """What was traced."""

    name: str
    gpu: str
    """The card that ran it."""
    schedule_digest: str
    """Of the schedule's file, which an untraced build of the same deployment has too."""
    batch: int
    """The variant's."""
    rows: int
    context: int
    """Tokens in each row."""


class Slice(NamedTuple):
    sm: int
    run: int
    part: int
    start_ns: float
    end_ns: float


@dataclass(frozen=True)
class Trace:
    subject: Subject
    runs: tuple[Run, ...]
    times_ns: tuple[tuple[int, ...], ...]
    """For each SM, when each part of each run began and when the last ended. The earliest is 0."""

    @property
    def duration_ns(self) -> int:
        return max(times[-1] for times in self.times_ns)

    @property
    def tick_ns(self) -> int:
        """The least difference between two readings. The timer of some cards moves only once a microsecond."""
        readings = sorted({time for times in self.times_ns for time in times})
        return min((later - earlier for earlier, later in pairwise(readings)), default=0)

    def slices(self) -> Iterator[Slice]:
        for sm, times in enumerate(self.times_ns):
            for index, (start, end) in enumerate(pairwise(times)):
                yield Slice(sm, index // len(PARTS), index % len(PARTS), start, end)


def from_marks(subject: Subject, runs: Sequence[Run], marks: Sequence[Sequence[int]]) -> Trace:
    """`marks` has the low 32 bits of the timer, which wrap every 4.3 s, for each SM.

    A kernel has room for its longest schedule, so marks past those of `runs` are left over from other launches.
    """
    used = len(PARTS) * len(runs) + 1
    lines = []
    for sm, line in enumerate(marks):
        gaps = [_signed(later - earlier) for earlier, later in pairwise(line[:used])]
        if len(line) < used or min(gaps) < 0:
            raise CheckError(f"SM {sm} left times that are out of order or too few for its {len(runs)} phases.")
        lines.append(list(accumulate(gaps, initial=_signed(line[0] - marks[0][0]))))
    first = min(line[0] for line in lines)
    return Trace(subject, tuple(runs), tuple(tuple(time - first for time in line) for line in lines))


def _signed(difference: int) -> int:
    return (difference + _WRAP // 2) % _WRAP - _WRAP // 2


@dataclass(frozen=True)
class Spread:
    p10_ns: float
    median_ns: float
    p90_ns: float

    def __str__(self) -> str:
        """In microseconds."""
        digits = 2 if self.median_ns < 1e4 else 1 if self.median_ns < 1e5 else 0
        low, median, high = (f"{ns / 1e3:.{digits}f}" for ns in (self.p10_ns, self.median_ns, self.p90_ns))
        return f"{median} ({low}-{high})"


@dataclass(frozen=True)
class PhaseTimes:
    """The spreads are over all layers, and over the SMs that have a share of the phase."""

    phase: str
    runs: int
    wait: Spread
    work: Spread
    finish: Spread
    share: float
    """Of all SMs' time. An SM without a share of a phase spends its time waiting in the next."""


def phase_times(trace: Trace, schedule: Schedule) -> list[PhaseTimes]:
    samples: dict[tuple[int, int], list[float]] = defaultdict(list)
    totals = [0.0] * len(schedule.phases)
    shares = [phase.shares for phase in schedule.phases]
    for piece in trace.slices():
        index = trace.runs[piece.run].index
        totals[index] += piece.end_ns - piece.start_ns
        if shares[index][piece.sm]:
            samples[index, piece.part].append(piece.end_ns - piece.start_ns)
    rows = []
    for index, phase in enumerate(schedule.phases):
        wait, work, finish = (_spread(samples[index, part]) for part in range(len(PARTS)))
        runs = sum(run.index == index for run in trace.runs)
        rows.append(PhaseTimes(phase.name, runs, wait, work, finish, totals[index] / (sum(totals) or 1)))
    return rows


def _spread(samples: Sequence[float]) -> Spread:
    ordered = sorted(samples)
    return Spread(*(ordered[ceil(len(ordered) * percent / 100) - 1] for percent in (10, 50, 90)))


def encode_trace(trace: Trace) -> bytes:
    """An event to a line."""
    head = json.dumps({"displayTimeUnit": "ns", "otherData": {"adamk": asdict(trace.subject)}})
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(trace))
    return f'{head[:-1]}, "traceEvents": [\n{events}\n]}}\n'.encode()


def _events(trace: Trace) -> Iterator[dict[str, Any]]:
    subject = trace.subject
    title = f"{subject.name}, batch {subject.rows}, context {subject.context}: measured on {subject.gpu}"
    yield {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": title}}
    digits = len(str(len(trace.times_ns) - 1))
    for sm in range(len(trace.times_ns)):
        thread = {"ph": "M", "pid": _PROCESS, "tid": _FIRST_THREAD + sm}
        yield thread | {"name": "thread_name", "args": {"name": f"SM {sm:0{digits}}"}}
        yield thread | {"name": "thread_sort_index", "args": {"sort_index": sm}}
    # Perfetto would give a slice of no length a row of its own.
    for piece in (piece for piece in trace.slices() if piece.end_ns > piece.start_ns):
        yield {
            "ph": "X",
            "pid": _PROCESS,
            "tid": _FIRST_THREAD + piece.sm,
            "cat": PARTS[piece.part],
            "name": trace.runs[piece.run].label(PARTS[piece.part]),
            "ts": piece.start_ns / 1e3,
            "dur": (piece.end_ns - piece.start_ns) / 1e3,
        }


def read_trace(path: Path, artifact: Artifact) -> Trace:
    """A file from `encode_trace`, which must be of one of the artifact's schedules."""
    try:
        document = json.loads(path.read_bytes())
        subject = decode(Subject, document["otherData"]["adamk"])
        if (schedule := read_schedules(artifact).get(subject.schedule_digest)) is None:
            raise InputError(
                f"{path} is a trace of {subject.name} at batch {subject.batch}, with a schedule that this artifact "
                "does not have. Trace the same deployment, built with +pipeline=traced."
            )
        runs = schedule.runs()
        names = [run.label(part) for run in runs for part in PARTS]
        return Trace(subject, runs, _times(document["traceEvents"], schedule.sms, names))
    except OSError as error:
        raise InputError(f"Cannot read the trace {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a whole trace as `adamk trace` writes it ({error!r:.100}).") from error


def _times(events: Any, sms: int, names: list[str]) -> tuple[tuple[int, ...], ...]:
    threads: dict[int, deque[Any]] = {_FIRST_THREAD + sm: deque() for sm in range(sms)}
    for event in events:
        if event["ph"] == "X":
            threads[event["tid"]].append(event)
    lines = []
    for sm, slices in enumerate(threads.values()):
        times = [round(1e3 * slices[0]["ts"])]
        for name in names:
            follows = slices and (slices[0]["name"], round(1e3 * slices[0]["ts"])) == (name, times[-1])
            times.append(times[-1] + (round(1e3 * slices.popleft()["dur"]) if follows else 0))
        if slices or times != sorted(times) or not 0 <= times[0] <= times[-1] < 2**53:
            raise ValueError(f"the slices of SM {sm} do not follow each other")
        lines.append(tuple(times))
    return tuple(lines)
