"""What the HTTP layer costs, over an engine that does no work: `python -m tests.http.overhead`.

The client has a process of its own. Both read the same monotonic clock.
"""

import gc
import logging
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

from adamk.artifact.store import open_artifact
from adamk.bench.served.cases import spread
from adamk.bench.served.rounds import Load, Pace, Shape
from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer
from adamk.runtime.http.problems import logger
from adamk.runtime.serving.service import _SWITCH_INTERVAL_S
from tests.bench.samples import write_artifact
from tests.graphs import decoder
from tests.http.harness import Scripted, running

VOCABULARY = 128_256
# A shape, a step's seconds, and the rounds to time.
CASES = (
    (Shape(448, 128), 0.001, 30),
    (Shape(64, 128, 16), 0.006, 5),
    (Shape(64, 128, 16), 0.001, 10),
    (Shape(64, 1), 0.003, 300),
    (Shape(1024, 1), 0.003, 300),
)


class Stamped(Scripted):
    """Notes when requests come, and when each one's tokens leave."""

    def start(self, on_events, on_failure):
        self.submitted_s, self.left_s = [], {}

        def stamp(events):
            now_s = time.perf_counter()
            for event in events:
                self.left_s.setdefault(event.request, []).append(now_s)
            on_events(events)

        super().start(stamp, on_failure)

    def submit(self, requests):
        self.submitted_s.append(time.perf_counter())
        super().submit(requests)


def rounds_of(url, shape, count):
    return Load(url, VOCABULARY, Pace(0, count, count, 0)).rounds(shape)


def microseconds(seconds):
    median, p99, _ = spread(seconds)
    return f"{median * 1e6:,.0f} (p99 {p99 * 1e6:,.0f})"


def measure(served, service, client, shape, step_s, count):
    (thread,) = (each for each in threading.enumerate() if each.name == "adamk-http")
    clock, service.step_s = time.pthread_getcpuclockid(thread.ident), step_s
    begun_s = time.clock_gettime(clock)
    timings = [timing for each in client.submit(rounds_of, served.url, shape, count).result() for timing in each]
    busy_s = time.clock_gettime(clock) - begun_s
    print(f"{shape.prompt_tokens} in, {shape.output_tokens} out, {shape.streams} at once, {step_s * 1e3:g} ms a step")
    print(f"  the event loop's CPU time, a token: {busy_s / len(timings) / shape.output_tokens * 1e6:,.0f}")
    if shape.output_tokens > 1:
        added = [timing.per_token_ms / 1e3 - step_s for timing in timings]
        print(f"  time per output token, less the step: {microseconds(added)}")
    if shape.streams == 1:
        left = (at for each in list(service.left_s.values())[-count:] for at in each)
        arrived = (at for timing in timings for at in timing.tokens_s)
        inward = [at - timing.sent_s for at, timing in zip(service.submitted_s[-count:], timings, strict=True)]
        outward = [end - start for start, end in zip(left, arrived, strict=True)]
        print(f"  a request, from the client to the engine: {microseconds(inward)}")
        print(f"  a token, from the engine to the client: {microseconds(outward)}")


def main():
    print("Microseconds, with", "uvloop" if find_spec("uvloop") else "asyncio's own loop")
    # As `adamk serve` has them on a GPU.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    logger.addHandler(logging.FileHandler(os.devnull))
    logger.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as client:
        artifact = open_artifact(write_artifact(Path(folder), decoder(vocabulary=VOCABULARY), max_context=2048))
        service = Stamped(artifact, random.Random(0).choices(range(VOCABULARY), k=128))
        with running(artifact, service=service, tokenizer=stand_in_tokenizer(VOCABULARY)) as served:
            gc.collect()
            gc.freeze()
            for case in CASES:
                measure(served, service, client, *case)


if __name__ == "__main__":
    main()
