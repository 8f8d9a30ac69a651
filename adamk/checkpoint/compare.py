"""Whether two configs describe the same computation. Equal shapes do not show it: Code Llama has Llama 2's."""

import json
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from adamk.artifact.encoding import lasting_digest
from adamk.cache import recall, remember
from adamk.checkpoint.quantisation.settings import KEY
from adamk.errors import InputError
from adamk.version import __version__


def require_same_model(built: Mapping[str, Any], found: Mapping[str, Any], where: str) -> None:
    """Raises InputError unless both canonical configs give the same graph."""
    # The artifact has its own dtype, and the weights' formats are checked with their tensors.
    built, found = ({key: it[key] for key in it if key not in ("dtype", KEY)} for it in (built, found))
    if built == found:
        return
    if built["model_type"] == found["model_type"]:
        settings = _with_defaults(built, where), _with_defaults(found, where)
        keys = sorted(key for key in {*built, *found} if settings[0].get(key) != settings[1].get(key))
    else:
        settings, keys = (built, found), ["model_type"]
    if not keys:
        return
    try:
        same = _graph_digest(found) == _graph_digest(built)
    except InputError:
        same = False
    if not same:
        before, now = ({key: json.dumps(it.get(key), default=str) for key in keys} for it in settings)
        differences = "; ".join(f"'{key}' is {now[key]}, not {before[key]}" for key in keys)
        raise InputError(
            f"{where} describes another model than the artifact's: {differences}. "
            "Build an artifact for these weights, with model.source set to their folder."
        )


def _graph_digest(config: Mapping[str, Any]) -> str:
    """A capture takes seconds, so its result is kept."""
    key = ("graph", __version__, version("transformers"), json.dumps(config, sort_keys=True))
    if (digest := recall(*key)) is None:
        from adamk.capture import capture

        # A new thread has none of the modes and default devices under which an engine builds its own model.
        with ThreadPoolExecutor(1) as thread:
            digest = lasting_digest(thread.submit(capture, config, "bf16", sys.maxsize).result())
        remember(digest, *key)
    return str(digest)


def _with_defaults(config: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """As transformers fills it in."""
    from transformers import AutoConfig  # Slow, so only once the two files differ.

    copy = json.loads(json.dumps(config))  # It edits its input.
    try:
        return dict(AutoConfig.for_model(**copy).to_dict())
    except Exception as error:  # Its validators raise classes that differ from version to version.
        raise InputError(f"{where} is not valid: {' '.join(str(error).split())}") from None
