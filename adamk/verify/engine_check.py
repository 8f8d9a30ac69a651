"""Runs TensorRT-LLM or vLLM with the plugin and without, and gathers what the plugin found."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from adamk import errors
from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError, InputError
from adamk.runtime.plugins import settings
from adamk.verify.engine_run import Job

COMMAND = (sys.executable, "-m", "adamk.verify.engine_run")

_LOG_LINES = 20
_LEAST_CONTEXT = 4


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
class StepTimes:
    """Of an output token, as the engine's caller sees it."""

    batch: int
    engine_ms: float
    plugin_ms: float


class EngineCheck:
    """Each run starts the engine anew. Raises CheckError where the plugin declines, or the paths disagree."""

    def __init__(self, engine: str, artifact: Artifact, model: Path, device: torch.device) -> None:
        if artifact.max_context < _LEAST_CONTEXT:
            raise InputError("The context leaves no decode steps to compare. Build with a larger batch.max_context.")
        self._engine, self._artifact, self._model, self._device = engine, artifact, model, device

    def compare(self) -> list[Agreement]:
        _, report = self._run(timed=False, plugin=True)
        found = []
        for batch in self._artifact.record.deployment.batch.sizes:
            steps = [step for step in report["comparisons"] if step["batch"] == batch and not step["chains"]]
            if len(steps) < 2:  # The first is the one at start-up.
                raise CheckError(f"{report['engine']} never gave the plugin a decode-only batch of {batch}.")
            worst = (max(step[key] for step in steps) for key in ("longest", "logits", "keys", "values", "allowed"))
            found.append(Agreement(batch, len(steps), *worst))
        return found

    def time(self) -> tuple[list[StepTimes], Mapping[str, Any]]:
        """With the plugin's report of its run."""
        with_plugin, report = self._run(timed=True, plugin=True)
        if missing := sorted(set(map(int, with_plugin)) - set(report["batch_sizes"])):
            raise CheckError(f"With its CUDA graphs on, {report['engine']} kept the batches of {missing} to itself.")
        alone, _ = self._run(timed=True, plugin=False)
        return [StepTimes(int(batch), alone[batch], with_plugin[batch]) for batch in alone], report

    def _run(self, timed: bool, plugin: bool) -> tuple[dict[str, float], dict[str, Any]]:
        with TemporaryDirectory(prefix="adamk-") as name:
            job, result, report, log = (Path(name, file) for file in ("job", "result", "report", "log"))
            job.write_text(json.dumps(asdict(Job(self._engine, str(self._artifact.path), str(self._model), timed))))
            with log.open("w") as stream:
                environment = self._environment(report if plugin else None, timed)
                subprocess.run([*COMMAND, job, result], env=environment, stdout=stream, stderr=stream, check=False)
            outcome, found = _read(result), _read(report)
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
        if reason := found.get("failure") or found.get("declined"):
            raise CheckError(f"The megakernel cannot take over from {found['engine']}. {reason}")
        if "error" in outcome:
            raise getattr(errors, outcome["error"], CheckError)(outcome["message"])
        if not outcome:
            raise CheckError(f"The engine stopped {'with' if plugin else 'without'} the plugin. Its log ends:\n{tail}")
        if plugin and not found:
            raise CheckError(f"The engine did not load the plugin for this model. Its log ends:\n{tail}")
        return outcome["token_ms"], found

    def _environment(self, report: Path | None, timed: bool) -> dict[str, str]:
        """The plugin is in if it has a file to report to."""
        names = (settings.ARTIFACT, settings.WEIGHTS, settings.STRICT, settings.REPORT, settings.COMPARE)
        environment = {name: value for name, value in os.environ.items() if name not in names}
        if self._device.type == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes an empty list for a GPU that is yet to be assigned.
        else:
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            index = self._device.index
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        if report:
            values = (self._artifact.path, self._model, 1, report, int(not timed))
            environment |= zip(names, map(str, values), strict=True)
        return environment


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_text())) if file.exists() else {}
