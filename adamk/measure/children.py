"""What the processes that run another engine share: their card, their end, and the cause in their log."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

_LOG_LINES = 12
_ERROR_LINE = re.compile(r"\b\w+(Error|Exception): \S.*")


def only_card(device: torch.device) -> dict[str, str]:
    """The variable under which a child sees that card alone."""
    if device.type == "cpu":
        card = "-1"  # vLLM takes an empty list for a GPU that is yet to be assigned.
    elif visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        card = visible.split(",")[device.index]
    else:
        card = str(device.index)
    return {"CUDA_VISIBLE_DEVICES": card}


def end_with_workers(process: "subprocess.Popen[bytes]") -> None:
    """It has a session of its own. An engine's workers are processes too, and hold the card's memory."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def excerpt(log: Path) -> str:
    """Where an engine's worker fails, the end of the log says only that the cause is further up."""
    text = log.read_text(errors="replace")
    tail = "\n".join(text.splitlines()[-_LOG_LINES:])
    earlier = [error for error in dict.fromkeys(it[0] for it in _ERROR_LINE.finditer(text)) if error not in tail]
    return "\n".join(["From its log:", *earlier[-_LOG_LINES:], tail])
