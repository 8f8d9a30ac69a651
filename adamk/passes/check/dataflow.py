"""Across SMs: every word is written once, every wait ends, and no word is overwritten while someone needs it.

A hazard spans the layers from one write of a buffer to the next. So each different such run of blocks is checked once,
between the prologue and the epilogue. With one kind of block, two layers stand for all.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise

from adamk.graph.op import Invalid, require
from adamk.ir.schedule import ProjectPhase, Schedule, phase_name, written
from adamk.passes.check.tasks import LOGITS, Access, Task, Version, run_of, tasks_of

_TAGS = 256
"""As in kernels/sync/handover.cuh."""
_ALL_WORDS = -1
_NONE: Version = ("", 0)
Words = defaultdict[Version, int]


def check_dataflow(schedule: Schedule) -> int:
    """Returns the number of tasks."""
    for phase in schedule.phases:
        placed = len(phase.bounds) == schedule.sms + 1 and phase.bounds[0] >= 0
        require(placed, f"{phase_name(phase)} is not placed on {schedule.sms} SMs")
    _check_halves(schedule)
    count = 0
    for blocks in _runs_between_writes(schedule):
        tasks = [
            task
            for index, layer in schedule.unrolled(blocks)
            for task in tasks_of(schedule, schedule.phases[index], layer, len(blocks))
        ]
        _check_written_once(schedule, tasks)
        _check_overwrites(_execute(tasks), schedule.batch)
        count += len(tasks)
    return count


def _runs_between_writes(schedule: Schedule) -> list[tuple[int, ...]]:
    """Also makes sure that no version of a buffer has the tag of the one before it, in this launch or the last."""
    pattern, writers = schedule.layer_blocks, defaultdict(list)
    for index, layer in schedule.unrolled(pattern):
        for link in written(schedule.phases[index]):
            if link.per_layer:
                writers[link.buffer].append(layer)
    runs = {pattern[:2]: None}
    for buffer, layers in writers.items():
        gaps = pairwise([*layers, layers[0] + schedule.tags_per_launch])
        require(all((later - earlier) % _TAGS for earlier, later in gaps), f"two versions of `{buffer}` share a tag")
        runs |= dict.fromkeys(pattern[earlier : later + 1] for earlier, later in pairwise(layers))
    return list(runs)


def _check_written_once(schedule: Schedule, tasks: Sequence[Task]) -> None:
    """Tags are safe to wrap only if every version replaces all of a buffer."""
    widths = {link.buffer: link.width for phase in schedule.phases for link in written(phase)}
    for phase in schedule.phases:
        if isinstance(phase, ProjectPhase):
            widths.update((LOGITS[0], segment.width) for segment in phase.stage.segments if segment.epilogue.logits)
    done: Words = defaultdict(int)
    for task in tasks:
        for write in task.writes:
            require(not done[write.version] & write.words, f"{task.name} writes `{write.version[0]}` a second time")
            done[write.version] |= write.words
    require(LOGITS in done, "nothing writes the logits")
    for (buffer, _), words in done.items():
        whole = run_of(0, schedule.batch * widths[buffer])
        require(not words & ~whole, f"a write runs past the end of `{buffer}`")
        require(words == whole, f"{(whole & ~words).bit_count()} words of `{buffer}` are never written")


def _check_halves(schedule: Schedule) -> None:
    """A one-bit tag tells a version only from the one before, so its reader must know that the one before that is gone.

    It is if the reader has received the one before, or if that is from an earlier launch.
    """
    for phase in schedule.phases:
        if isinstance(phase, ProjectPhase) and phase.tiling.in_halves:
            link = phase.stage.input
            in_turn = link.per_layer and link.offset == 0 and not phase.stage.blocks
            alone = not link.per_layer and link.offset in (0, schedule.layers)
            require(in_turn or alone, f"{phase_name(phase)} may take an old `{link.buffer}` for a new one")


def _execute(tasks: Sequence[Task]) -> list[Task]:
    """Runs each SM's tasks in its own order, each when its reads have arrived. Returns one order in which all end."""
    queues: dict[int, deque[Task]] = defaultdict(deque)
    for task in tasks:
        queues[task.sm].append(task)
    arrived: Words = defaultdict(int)
    order: list[Task] = []
    while len(order) < len(tasks):
        before = len(order)
        for queue in queues.values():
            while queue and not _missing(queue[0].reads, arrived):
                order.append(queue.popleft())
                _add(order[-1].writes, arrived)
        if len(order) == before:
            stuck = min((queue[0] for queue in queues.values() if queue), key=tasks.index)
            buffer = _missing(stuck.reads, arrived)[0].version[0]
            raise Invalid(f"deadlock: {stuck.name} waits for `{buffer}`, which nothing can write first")
    return order


def _check_overwrites(order: Sequence[Task], batch: int) -> None:
    """Before a task writes, the words that it has received must prove that the previous version is done with."""
    users: dict[Version, list[Task]] = defaultdict(list)
    for task in order:
        for version in {access.version for access in task.reads + task.writes}:
            users[version].append(task)
    versions = sorted(users)
    previous = {now: before if before[0] == now[0] else _NONE for before, now in pairwise([_NONE, *versions])}
    knowledge = cache(lambda received: _Knowledge(received, order))
    gathered: dict[int, tuple[Access, ...]] = defaultdict(tuple)

    def rivals(task: Task, write: Access, received: tuple[Access, ...]) -> list[Task]:
        old = Access(previous[write.version], _ALL_WORDS if task.anywhere else write.words)
        unfinished = knowledge(received).unfinished(old.version, users[old.version]) if users[old.version] else []
        # An epilogue may update a value in place: the thread that writes a word has just read it.
        in_place = old in task.streamed and not _overlap(task.gated + task.possible, old)
        others = (other for other in unfinished if not (in_place and other is task))
        return [other for other in others if _overlap(other.reads + other.writes, old)]

    def evidence(task: Task) -> Iterable[tuple[Access, ...]]:
        """Words that have arrived before the task writes. A scattered read could come from any one of its writers."""
        writers = (other for read in task.scattered for other in users[read.version] if _overlap(other.writes, read))
        proofs = dict.fromkeys(writer.gated for writer in writers) or [task.gated]
        gates = dict.fromkeys(tuple(Access(it, 1 << row) for it in task.row_gates) for row in range(batch))
        return [proof + own for proof in proofs for own in gates]

    def follows_a_pair(task: Task, write: Access, received: tuple[Access, ...]) -> bool:
        """Whether each word waits for one in its place, whose writer had proof enough."""
        for read in (read for own, read in task.paired if own == write):
            proofs = {other.gated for other in users[read.version] if _overlap(other.writes, read)}
            if proofs and not any(rivals(task, write, received + proof) for proof in proofs):
                return True
        return False

    for task in order:
        for write in task.writes:
            # The SM's last gather mostly settles it, and many tasks share that proof.
            last = gathered[task.sm]
            for received in evidence(task) if rivals(task, write, last) else ():
                if (others := rivals(task, write, known := last + received)) and not follows_a_pair(task, write, known):
                    buffer = write.version[0]
                    raise Invalid(f"{task.name} may overwrite `{buffer}` while {others[0].name} still uses it")
        if task.gathers:
            gathered[task.sm] = task.gated


class _Knowledge:
    """What must have happened, given that some words have arrived."""

    def __init__(self, received: Iterable[Access], order: Sequence[Task]) -> None:
        self._written: Words = defaultdict(int)
        self._started: set[Task] = set()
        self._finished: set[Task] = set()
        self._unfinished: dict[Version, list[Task]] = {}
        _add(received, self._written)
        scatterers: Counter[Version] = Counter()
        moved_on: set[int] = set()
        for task in reversed(order):  # a task's readers come before it
            seen = any(self._written[write.version] & write.words for write in task.writes)
            # A task that writes nothing ends in a barrier, so its SM's later writes show that it is over.
            if not seen and (task.writes or task.sm not in moved_on):
                continue
            moved_on.add(task.sm)
            self._started.add(task)
            _add(task.gated, self._written)
            if not _missing(task.writes, self._written):
                self._finished.add(task)
                _add(task.streamed, self._written)
                if task.scattered:
                    scatterers[task.writes[0].version] += 1
                    _add(task.scattered if scatterers[task.writes[0].version] == task.peers else (), self._written)
            else:
                for write, read in task.paired:
                    self._written[read.version] |= self._written[write.version] & write.words

    def unfinished(self, version: Version, users: Sequence[Task]) -> list[Task]:
        """The users of a version that may still read or write it."""
        if version not in self._unfinished:
            self._unfinished[version] = [task for task in users if not self._is_done_with(task, version)]
        return self._unfinished[version]

    def _is_done_with(self, task: Task, version: Version) -> bool:
        if task in self._finished:
            return True
        later = task.streamed + task.scattered + task.writes
        return task in self._started and all(access.version != version for access in later)


def _add(accesses: Iterable[Access], words: Words) -> None:
    for access in accesses:
        words[access.version] |= access.words


def _missing(accesses: Iterable[Access], words: Words) -> list[Access]:
    return [access for access in accesses if words[access.version] & access.words != access.words]


def _overlap(accesses: Iterable[Access], other: Access) -> bool:
    return any(access.version == other.version and access.words & other.words for access in accesses)
