"""One run of another engine, in a process of its own: `python -m adamk.verify.engine_run JOB.json RESULT.json`."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from random import Random
from statistics import median

from adamk.artifact.artifact import Artifact
from adamk.artifact.store import open_artifact
from adamk.errors import AdamkError

Generate = Callable[[list[list[int]], int], list[list[int]]]

_COMPARED_TOKENS, _TIMED_TOKENS, _TIMED_CONTEXT, _SAMPLES = 8, 128, 512, 3
_REPORT_LAG_S = 1.5


@dataclass(frozen=True)
class Job:
    engine: str
    artifact: str
    model: str
    timed: bool
    """Times steps, with the engine's CUDA graphs. Otherwise it only decodes, without them."""


def timed_shape(artifact: Artifact) -> tuple[int, int]:
    """The tokens of a timed prompt, and how many follow it."""
    tokens = min(_TIMED_TOKENS, artifact.max_context // 2)
    return min(_TIMED_CONTEXT, artifact.max_context - 1) - tokens, tokens


def run(job: Job) -> dict[int, float]:
    """If timed, the milliseconds of an output token for each batch size."""
    artifact, times = open_artifact(job.artifact), {}
    with import_module(f"adamk.runtime.plugins.{job.engine}.launch").launch(artifact, job.model, job.timed) as generate:
        for batch in artifact.record.deployment.batch.sizes:
            if job.timed:
                times[batch] = _token_ms(artifact, generate, batch)
            else:
                _decode(artifact, generate, batch)
        time.sleep(_REPORT_LAG_S)  # An engine may end its workers before they write their last counts.
    return times


def _prompts(artifact: Artifact, lengths: list[int]) -> list[list[int]]:
    random = Random(0)
    return [random.choices(range(artifact.graph.vocabulary), k=length) for length in lengths]


def _decode(artifact: Artifact, generate: Generate, batch: int) -> None:
    """Rows of unequal lengths cross a page's edge; then one of them goes to the end of the context."""
    tokens = min(_COMPARED_TOKENS + batch, artifact.max_context // 2)  # Rows may join one step after another.
    room = artifact.max_context - tokens - 1
    lengths = [max(min(artifact.page_tokens * (1 + row % 3) - 3 - row // 3, room), 1) for row in range(batch)]
    generate(_prompts(artifact, lengths), tokens)
    generate(_prompts(artifact, [max(room, 1), *lengths[1:]]), tokens)


def _token_ms(artifact: Artifact, generate: Generate, batch: int) -> float:
    """What the later tokens add to a call that stops at the first, so scheduling and sampling count too."""
    length, tokens = timed_shape(artifact)
    prompts = _prompts(artifact, [length] * batch)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - start

    seconds(tokens)
    return median(seconds(tokens) - seconds(1) for _ in range(_SAMPLES)) / (tokens - 1) * 1e3


def main(job_file: str, result_file: str) -> None:
    result: dict[str, object]
    try:
        result = {"token_ms": run(Job(**json.loads(Path(job_file).read_text())))}
    except AdamkError as error:
        result = {"error": type(error).__name__, "message": str(error)}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
