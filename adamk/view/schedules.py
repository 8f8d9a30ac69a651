"""The schedules in an artifact, read without the compiler."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from adamk.artifact.artifact import Artifact
from adamk.artifact.encoding import decode, renamed_since_format_1
from adamk.view.wording import short

_FILE = re.compile(r"schedule/batch[0-9]+-context[0-9]+\.json")


@dataclass(frozen=True)
class Region:
    name: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True)
class Ring:
    frame_bytes: int
    frames: int


@dataclass(frozen=True)
class Tiling:
    regions: tuple[Region, ...] = ()
    """Offsets are within the workspace."""


@dataclass(frozen=True)
class Phase:
    name: str
    section: Literal["prologue", "body", "epilogue"]
    bounds: tuple[int, ...]
    tiling: Tiling = Tiling()
    blocks: tuple[int, ...] = ()
    """Those that have it, unless all do."""

    @property
    def shares(self) -> list[int]:
        """The number of items on each SM."""
        return [end - start for start, end in pairwise(self.bounds)]


@dataclass(frozen=True)
class Node:
    """Of the simulated DAG, on the busiest SM."""

    kind: str
    phase: str
    layer: int
    start_ns: float
    end_ns: float
    frames: int
    size_bytes: int
    after: tuple[int, ...]
    critical: bool

    @property
    def on_consumers(self) -> bool:
        """The other kinds go on while the consumer warps do something else."""
        return self.kind not in ("load", "copy", "handover")


@dataclass(frozen=True)
class Run:
    """A phase as it runs: one in the body does so once a layer."""

    index: int
    phase: str
    layer: int | None

    def label(self, part: str) -> str:
        return f"{short(self.phase)} {part}" + ("" if self.layer is None else f", layer {self.layer}")


@dataclass(frozen=True)
class Schedule:
    batch: int
    context: int
    """The upper end of the range of lengths that it serves."""
    layers: int
    sms: int
    ring: Ring
    regions: tuple[Region, ...]
    """The ring and the tables. The workspace starts where they end."""
    phases: tuple[Phase, ...]
    timeline: tuple[Node, ...]
    """The prologue, the layers that were played and the epilogue."""
    pattern: tuple[int, ...] = ()
    played: tuple[tuple[int, ...], ...] = ()
    """As in `adamk.ir.schedule.Schedule`. Format 1 has neither, as it has one block."""

    def runs(self) -> tuple[Run, ...]:
        """All of a step's, in order."""

        def section(name: str, layer: int | None, block: int = 0) -> list[Run]:
            own = ((index, it) for index, it in enumerate(self.phases) if it.section == name)
            return [Run(index, it.name, layer) for index, it in own if block in (it.blocks or [block])]

        pattern = self.pattern or (0,) * self.layers
        body = (run for layer, block in enumerate(pattern) for run in section("body", layer, block))
        return (*section("prologue", None), *body, *section("epilogue", None))

    def stands_for(self, layer: int) -> int:
        """The number of the model's layers that are predicted to repeat one of the timeline's."""
        return self.played[layer][1] if self.played else self.layers - 1 if layer else 1

    def layer_of(self, node: Node) -> int | None:
        """None before and after the layers."""
        return node.layer if any(it.name == node.phase and it.section == "body" for it in self.phases) else None

    @property
    def steady_layer(self) -> int:
        """The last layer in the timeline, which is of the commonest block."""
        return max(self.layer_of(node) or 0 for node in self.timeline)


def read_schedules(artifact: Artifact) -> dict[str, Schedule]:
    """By the digest of their files, in order of batch and then context."""
    found = {
        blob.digest: artifact.folder.parse(name, _schedule, renamed_since_format_1)
        for name, blob in artifact.folder.blobs.items()
        if _FILE.fullmatch(name)
    }
    return dict(sorted(found.items(), key=lambda entry: (entry[1].batch, entry[1].context)))


def _schedule(data: object) -> Schedule:
    schedule = decode(Schedule, data)
    if not schedule.timeline or not {node.phase for node in schedule.timeline} <= {it.name for it in schedule.phases}:
        raise ValueError("its timeline is not of its phases")
    if any(len(phase.shares) != schedule.sms or max(phase.shares, default=0) < 1 for phase in schedule.phases):
        raise ValueError("a phase is not shared among its SMs")
    return schedule
