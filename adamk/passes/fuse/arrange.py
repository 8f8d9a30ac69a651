"""Other fusions and orders. A projection cut in two gathers twice, but one half's work can hide a hand-over."""

from collections.abc import Iterator
from dataclasses import replace

from adamk.ir.stages import Attention, Embedding, Projection, Reorder, Stage, projection_name


def arrangements(stages: tuple[Stage, ...]) -> Iterator[tuple[Stage, ...]]:
    """`stages`, then each cut of one projection, with either half put off to any place before its first reader."""
    yield stages
    for index, stage in enumerate(stages):
        if not isinstance(stage, Projection):
            continue
        for cut in range(1, len(stage.segments)):
            halves = [
                replace(stage, name=projection_name(segments), segments=segments)
                for segments in (stage.segments[:cut], stage.segments[cut:])
            ]
            for first, second in (halves, halves[::-1]):
                made = {link.value for segment in second.segments for link in segment.epilogue.outputs}
                for place in range(index + 1, len(stages)):
                    yield (*stages[:index], first, *stages[index + 1 : place], second, *stages[place:])
                    if made & _reads(stages[place]) or stages[place].section != stage.section:
                        break


def _reads(stage: Stage) -> set[str]:
    match stage:
        case Embedding():
            return {link.value for link in stage.epilogue.inputs}
        case Reorder():
            return {stage.input.value}
        case Projection():
            return {stage.input.value, *(link.value for s in stage.segments for link in s.epilogue.inputs)}
        case Attention():
            return {head.input.value for head in (stage.query, stage.key, stage.value)}
