"""What an operator asks of a plugin. It travels in the environment, which reaches an engine's workers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from adamk.errors import InputError

ARTIFACT, WEIGHTS = "ADAMK_ARTIFACT", "ADAMK_WEIGHTS"
STRICT, REPORT, COMPARE = "ADAMK_STRICT", "ADAMK_REPORT", "ADAMK_COMPARE"


@dataclass(frozen=True)
class Settings:
    artifact: str
    """A folder, a digest in the local store or a registry reference."""
    weights: str | None = None
    """The checkpoint's folder, which only a quantised model, a mixture or a hybrid needs."""
    strict: bool = False
    """Whether declining stops the engine, instead of leaving every step to it."""
    report: Path | None = None
    """A JSON file to keep up to date with the plugin's state."""
    compare: bool = False
    """Whether every step runs through both paths. The engine must not use CUDA graphs then."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings | None":
        """None unless an artifact is named."""
        if not (artifact := environment.get(ARTIFACT)):
            return None
        report = environment.get(REPORT)
        return cls(
            artifact,
            environment.get(WEIGHTS) or None,
            _switch(environment, STRICT),
            Path(report) if report else None,
            _switch(environment, COMPARE),
        )


def _switch(environment: Mapping[str, str], name: str) -> bool:
    text = environment.get(name, "").lower()
    if text not in ("", "0", "1", "false", "true"):
        raise InputError(f"{name} is `{environment[name]}`; it must be 0 or 1.")
    return text in ("1", "true")
