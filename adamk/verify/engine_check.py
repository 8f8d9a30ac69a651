"""Runs TensorRT-LLM or vLLM with the plugin and without, and gathers what the plugin found."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Literal, Self, get_args

import torch

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import ENGINE_BYTES, engine_cache_bytes
from adamk.errors import CheckError, InputError
from adamk.measure.clients import FEWEST
from adamk.runtime.plugins.counters import Share
from adamk.scheduling.prediction.traffic import Outcome, arrivals_of, request_of
from adamk.verify.engine_process import EngineProcess
from adamk.verify.engine_run import SENDERS, Job, first_prompt_tokens

Run = Literal["compared", "plugin", "alone"]

_LEAST_CONTEXT = 4
_REPORT_LAG_S = 1.3


@dataclass(frozen=True)
class Agreement:
    """The worst of one batch size's steps. Distances are relative L2 between the two paths."""

    batch: int
    steps: int
    longest: int
    logits: float
    keys: float
    values: float
    allowed: float


@dataclass(frozen=True)
class Times:
    """Of one run, as the engine's caller sees them. Only the plugin's run has shares."""

    token_ms: Mapping[int, float]
    """By batch size."""
    first_token_ms: float
    share: Share | None = None
    """From the engine's start until those were timed."""
    requests_per_s: float | None = None
    """Of the stream, if the engine can be given one."""
    outcomes: Sequence[Outcome] = ()
    stream_share: Share | None = None


class EngineCheck:
    """Each run has an engine of its own. Raises CheckError where the plugin declines, or the paths disagree.

    An engine fills the card, so they start in turn. With the `planned_cache`, they start together if they fit.
    """

    def __init__(self, engine: str, artifact: Artifact, model: Path, device: torch.device, planned_cache: bool) -> None:
        if artifact.max_context < _LEAST_CONTEXT:
            raise InputError("The context leaves no decode steps to compare. Build with a larger batch.max_context.")
        cache_tokens = artifact.cache_pages * artifact.page_tokens if planned_cache else None
        self._job = Job(engine, str(artifact.path), str(model), graphs=True, cache_tokens=cache_tokens)
        self._artifact, self._device, self._sizes = artifact, device, artifact.record.deployment.batch.sizes
        self._processes: dict[Run, EngineProcess] = {}

    def __enter__(self) -> Self:
        if self._job.cache_tokens and self._all_fit():
            for run in get_args(Run):
                self.start(run)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.close()

    def start(self, run: Run) -> EngineProcess:
        """Unless it has been started. It does not wait."""
        if run not in self._processes:
            job = replace(self._job, graphs=run != "compared")
            self._processes[run] = EngineProcess(job, run != "alone", self._device)
        return self._processes[run]

    def compare(self) -> list[Agreement]:
        with self._running("compared") as engine:
            for batch in self._sizes:
                engine.call("decode", batch)
            report = engine.report()
        found = []
        for batch in self._sizes:
            steps = [step for step in report["comparisons"] if step["batch"] == batch and not step["chains"]]
            if len(steps) < 2:  # The first is the one at start-up.
                raise CheckError(f"{report['engine']} never gave the plugin a decode-only batch of {batch}.")
            worst = (max(step[key] for step in steps) for key in ("longest", "logits", "keys", "values", "allowed"))
            found.append(Agreement(batch, len(steps), *worst))
        return found

    def time(self, seconds: float) -> tuple[Times, Times]:
        """With the plugin, and without. Both get the same stream, of about so many seconds."""
        for process in self._processes.values():  # One that is still starting would slow the timed one.
            process.await_start()
        with self._running("plugin") as engine:
            with_plugin, report = self._times(engine, seconds), engine.report()
        if missing := sorted(set(self._sizes) - set(report["batch_sizes"])):
            raise CheckError(f"With its CUDA graphs on, {report['engine']} kept the batches of {missing} to itself.")
        with self._running("alone") as engine:
            return with_plugin, self._times(engine, seconds, with_plugin.requests_per_s)

    def _times(self, engine: EngineProcess, seconds: float, per_s: float | None = None) -> Times:
        token_ms = {batch: engine.call("token_ms", batch) for batch in self._sizes}
        times = Times(token_ms, engine.call("first_token_ms"), share_of(engine))
        if self._job.engine not in SENDERS:
            return times
        per_s = per_s or self._throughput(times) / 2
        arrivals = arrivals_of(self._artifact.slo, self._artifact.max_context, max(ceil(per_s * seconds), FEWEST))
        outcomes, before, after = engine.call("stream", arrivals, per_s), times.share, share_of(engine)
        share = after.since(before) if before and after else None
        return replace(times, requests_per_s=per_s, outcomes=outcomes, stream_share=share)

    def _throughput(self, times: Times) -> float:
        """Of the SLO's requests a second, with a full batch. The plan's would leave out the engine's own host time."""
        artifact, batch = self._artifact, self._sizes[-1]
        prompt, output = request_of(artifact.slo, artifact.max_context)
        prefill_ms = times.first_token_ms * max(prompt / first_prompt_tokens(artifact), 1)
        return 1e3 / (prefill_ms + output * max(times.token_ms[batch], 0) / batch)

    @contextmanager
    def _running(self, run: Run) -> Iterator[EngineProcess]:
        yield self.start(run)
        self._processes.pop(run).close()

    def _all_fit(self) -> bool:
        """A CPU takes them in turn."""
        if self._device.type != "cuda":
            return False
        memory = self._artifact.plan.memory
        cache_bytes = engine_cache_bytes(self._artifact) + memory.state_bytes
        each = memory.weight_bytes + cache_bytes + memory.working_bytes + ENGINE_BYTES
        needed = 3 * each + 2 * (memory.plugin_bytes + memory.packed_bytes) + ENGINE_BYTES
        return needed <= torch.cuda.mem_get_info(self._device)[0]


def share_of(engine: EngineProcess) -> Share | None:
    """Of an idle engine's steps so far, once the plugin has written them down. None without the plugin."""
    if not engine.plugin:
        return None
    time.sleep(_REPORT_LAG_S)
    report = engine.report()
    return Share(report["kernel_steps"], report["engine_steps"])
