"""Starts the process that times vLLM, and outlives its crash or its hang."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from adamk.bench.peers.vllm_run import Job, Result
from adamk.runtime.plugins import settings

COMMAND = (sys.executable, "-m", "adamk.bench.peers.vllm_run")
TIMEOUT_S = 1800.0

_LOG_LINES = 12
_ERROR_LINE = re.compile(r"\b\w+(Error|Exception): \S.*")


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
            with suppress(ProcessLookupError):  # The engine's core is a process too, and holds the card's memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        result = Result(**json.loads(result_file.read_text())) if result_file.exists() else None
        return result, f"{ending} {_excerpt(log.read_text(errors='replace'))}"


def _excerpt(log: str) -> str:
    """Where the engine's core fails, the end of the log says only that the cause is further up."""
    tail = "\n".join(log.splitlines()[-_LOG_LINES:])
    earlier = [error for error in dict.fromkeys(it[0] for it in _ERROR_LINE.finditer(log)) if error not in tail]
    return "\n".join(["From its log:", *earlier[-_LOG_LINES:], tail])


def _environment(device: torch.device) -> dict[str, str]:
    """Without an artifact's name, adamk's plugin does nothing. The operator's own settings for vLLM hold."""
    local = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment = local | {name: value for name, value in os.environ.items() if name != settings.ARTIFACT}
    if device.type == "cpu":
        card = "-1"  # vLLM takes an empty list for a GPU that is yet to be assigned.
    elif visible := environment.get("CUDA_VISIBLE_DEVICES"):
        card = visible.split(",")[device.index]
    else:
        card = str(device.index)
    return environment | {"CUDA_VISIBLE_DEVICES": card}
