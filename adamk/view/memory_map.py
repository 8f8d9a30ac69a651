"""Draws how a block's shared memory is divided, and how the phases take turns in its workspace."""

from collections.abc import Sequence

from adamk.view.schedules import Region, Schedule
from adamk.view.svg import LEFT, RIGHT, Figure, Label, Scale, Shape, fitting
from adamk.view.wording import short, size

KIB = 1024
_ROW = 22
_STYLES = {"activations": "input", "new_heads": "input", "partials": "sums", "records": "sums"}


def memory_map(schedule: Schedule, capacity_bytes: int) -> Figure:
    figure = Figure("The block's shared memory, and each phase's part of the workspace")
    start = max(region.end for region in schedule.regions)
    workspace = max((region.end for phase in schedule.phases for region in phase.tiling.regions), default=0)
    whole = Scale(0, capacity_bytes)
    _draw_block(figure, whole, schedule, start, workspace)

    y = 86.0
    left, right = whole.x(start), whole.x(start + workspace)
    figure.shapes.append(Shape(f"M{left:.1f} 52H{right:.1f}L{RIGHT} {y - 4}H{LEFT}z", "zoom"))
    zoom = Scale(0, workspace)
    for phase in schedule.phases:
        for turn, regions in enumerate(lifetimes(phase.tiling.regions)):
            if turn:
                figure.labels.append(Label(LEFT - 10, y + _ROW / 2, "then", "muted", "end"))
            else:
                figure.name(y + _ROW / 2, short(phase.name))
            figure.box(LEFT, RIGHT, y, _ROW, "free", f"{phase.name} leaves this free")
            for region in regions:
                text = f"{region.name} {size(region.size)}"
                tip = f"{phase.name}: {region.name}, {region.size:,} bytes from {start + region.offset:,}"
                texts = (f"{text}, in reused memory", text) if turn else (text,)
                style = _STYLES.get(region.name, "table")
                figure.box(zoom.x(region.offset), zoom.x(region.end), y, _ROW, style, tip, *texts, region.name)
            y += _ROW
        y += 5 * bool(phase.tiling.regions)
    figure.axis(zoom, y, KIB, "KiB of workspace")
    return figure


def _draw_block(figure: Figure, scale: Scale, schedule: Schedule, start: int, workspace: int) -> None:
    def box(offset: float, length: float, style: str, name: str) -> None:
        tip = f"{name}: {length:,} bytes from {offset:,}"
        texts = (name, name.removeprefix("frame ")) if style == "frame" else (f"{name} {size(length)}", name)
        figure.box(scale.x(offset), scale.x(offset + length), 20, 32, style, tip, *texts)

    ring = schedule.ring
    figure.name(36, "one block")
    figure.labels.append(Label(LEFT, 9, f"a ring of {ring.frames} frames of {size(ring.frame_bytes)}", "muted"))
    figure.labels.append(Label(RIGHT, 9, f"limit {size(scale.span)}", "muted", "end"))
    box(start + workspace, scale.span - start - workspace, "free", "free")
    box(start, workspace, "input", "workspace")
    for region in schedule.regions:
        if region.name != "ring":
            box(region.offset, region.size, "table", region.name)
            continue
        for frame in range(ring.frames):
            box(region.offset + frame * ring.frame_bytes, ring.frame_bytes, "frame", f"frame {frame}")


def lifetimes(regions: Sequence[Region]) -> list[list[Region]]:
    """The regions that are live together, in turn. One that overlaps an earlier one comes to life as that one dies."""
    turns: list[list[Region]] = []
    for region in (region for region in regions if region.size):
        live = turns[-1] if turns else []
        kept = [other for other in live if other.end <= region.offset or region.end <= other.offset]
        if turns and len(kept) == len(live):
            live.append(region)
        else:
            turns.append([*kept, region])
    return turns


def peak_bars(peaks: Sequence[tuple[str, int]], capacity_bytes: int) -> Figure:
    """`peaks` are named, and the last is the one that was built."""
    figure = Figure("Peak shared memory with and without K-splitting and reuse")
    scale = Scale(0, max(capacity_bytes, *(peak for _, peak in peaks)))
    x, y = scale.x(capacity_bytes), 20.0
    for index, (name, peak) in enumerate(peaks, 1):
        style = "sums" if index == len(peaks) else "over" if peak > capacity_bytes else "table"
        text = size(peak) + (": does not fit" if peak > capacity_bytes else "")
        end, middle = scale.x(peak), y + _ROW / 2
        figure.name(middle, name)
        figure.box(LEFT, end, y, _ROW, style, f"{peak:,} bytes")
        # Wherever the limit's line does not cross it.
        if fitting(min(x, end) - LEFT - 8, text):
            figure.labels.append(Label(LEFT + 8, middle, text))
        elif fitting(end - x - 8, text):
            figure.labels.append(Label(end - 8, middle, text, "", "end"))
        else:
            figure.labels.append(Label(max(x, end) + 8, middle, text))
        y += _ROW + 5
    figure.line(x, 16, y, "limit")
    figure.labels.append(Label(x, 8, f"limit {size(capacity_bytes)}", "muted", "end"))
    figure.axis(scale, y, KIB, "KiB")
    return figure
