"""Carries the plugin's settings to the engine's worker, which is sure to get only variables that start with TLLM."""

import os
from pathlib import Path

from adamk.runtime.plugins import settings
from adamk.runtime.plugins.settings import Settings

_PREFIX = "TLLM_"
_OPTIONAL = (settings.WEIGHTS, settings.STRICT, settings.REPORT, settings.COMPARE)


def send_to_workers(artifact: Path) -> Settings:
    given = {name: os.environ.get(name, "") for name in _OPTIONAL} | {settings.ARTIFACT: str(artifact.absolute())}
    sent = Settings.from_environment(given)  # A mistake shows here, and not in a worker's traceback.
    assert sent is not None
    os.environ.update({_PREFIX + name: text for name, text in given.items()})
    return sent


def received() -> Settings | None:
    """What was not sent comes from the worker's own variables.

    The engine applies `env_overrides` to them only after it has imported the plugin, and a worker that was started
    before that import has nothing else.
    """
    sent = {name.removeprefix(_PREFIX): text for name, text in os.environ.items() if name.startswith(_PREFIX)}
    return Settings.from_environment({**os.environ, **{name: text for name, text in sent.items() if text}})
