"""Carries the plugin's settings to the engine's worker, which is sure to get only variables that start with TLLM."""

import os
from pathlib import Path

from adamk.runtime.plugins import settings
from adamk.runtime.plugins.settings import Settings

_PREFIX = "TLLM_"
_OPTIONAL = (settings.WEIGHTS, settings.STRICT, settings.REPORT, settings.COMPARE)


def send_to_workers(artifact: Path) -> None:
    given = {name: os.environ.get(name, "") for name in _OPTIONAL} | {settings.ARTIFACT: str(artifact.absolute())}
    Settings.from_environment(given)  # A mistake shows here, and not in a worker's traceback.
    os.environ.update({_PREFIX + name: text for name, text in given.items()})


def received() -> Settings | None:
    """A worker that was started before the plugin was installed has only what the operator gave it."""
    sent = {name.removeprefix(_PREFIX): text for name, text in os.environ.items() if name.startswith(_PREFIX)}
    return Settings.from_environment(sent) or Settings.from_environment()
