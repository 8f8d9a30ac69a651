"""Starts the process that times vLLM, and outlives its crash or its hang."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from adamk.bench.peers.vllm_run import Job, Result
from adamk.measure.children import end_with_workers, excerpt, only_card
from adamk.runtime.plugins import settings

COMMAND = (sys.executable, "-m", "adamk.bench.peers.vllm_run")
TIMEOUT_S = 1800.0


def time_vllm(job: Job, device: torch.device) -> Result:
    """An outcome for every size. If the engine dies in one, it is started again for those that follow."""
    found = Result("")
    while sizes := job.sizes[len(found.outcomes) :]:
        result, ending = _run(replace(job, sizes=sizes), device)
        if result is None:
            found.outcomes += [f"It did not start. {ending}"] * len(sizes)
        else:
            found.version = result.version
            found.outcomes += [*result.outcomes, ending][: len(sizes)]
    return found


def _run(job: Job, device: torch.device) -> tuple[Result | None, str]:
    """What the process wrote, and how it ended."""
    with TemporaryDirectory(prefix="adamk-") as folder:
        job_file, result_file, log = (Path(folder, name) for name in ("job", "result", "log"))
        job_file.write_text(json.dumps(asdict(job)))
        with log.open("w") as stream:
            process = subprocess.Popen(
                [*COMMAND, job_file, result_file],
                env=_environment(device),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )
        try:
            ending = f"Its process exited with {process.wait(TIMEOUT_S)}."
        except subprocess.TimeoutExpired:
            ending = f"Its process was stopped after {TIMEOUT_S:g} s."
        finally:
            end_with_workers(process)
        result = Result(**json.loads(result_file.read_text())) if result_file.exists() else None
        return result, f"{ending} {excerpt(log)}"


def _environment(device: torch.device) -> dict[str, str]:
    """Without an artifact's name, adamk's plugin does nothing. The operator's own settings for vLLM hold."""
    local = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment = local | {name: value for name, value in os.environ.items() if name != settings.ARTIFACT}
    return environment | only_card(device)
