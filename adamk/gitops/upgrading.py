"""The config in an earlier release's lock. What adamk has gained since then is not a change by the operator."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from operator import attrgetter
from typing import Any

from adamk.artifact.encoding import default_of
from adamk.config import gpu_presets, presets
from adamk.config.yaml_text import read_file
from adamk.presets import CONF
from adamk.spec import GpuSpec


def with_later_keys(locked: Any, value: Any) -> Any:
    """`locked` is a part of a lock's config, and `value` the same part of the deployment now.

    A lock spells out every key that its release knew. One that it lacks gets what adamk supplies unasked.
    """
    if isinstance(locked, list) and isinstance(value, tuple) and len(locked) == len(value):
        return list(map(with_later_keys, locked, value))
    if not isinstance(locked, Mapping) or not is_dataclass(value):
        return locked
    completed = dict(locked)
    for field in fields(value):
        now, default = getattr(value, field.name), default_of(field)
        if field.name in locked:
            completed[field.name] = with_later_keys(locked[field.name], now)
        elif is_dataclass(now) and is_dataclass(default):
            completed[field.name] = with_later_keys({}, now)
        elif now is not None and (now == default or _from_preset(value, field.name)):
            completed[field.name] = now
        elif default not in (MISSING, None):
            completed[field.name] = default
    return completed


def gained_passes(locked: Any, now: Mapping[str, Any]) -> bool:
    """Whether the pipeline is a shipped one with all the locked passes, in order. Both are text, as in a lock."""
    before = locked.get("passes") if isinstance(locked, Mapping) else None
    if not isinstance(before, list) or len(before) >= len(now["passes"]):
        return False
    shipped = (read_file(path)[0].plain() for path in presets.options("pipeline", [CONF]))
    later = iter(now["passes"])
    return all(entry in later for entry in before) and now in shipped


def _from_preset(section: Any, key: str) -> bool:
    """By figures and not by name, since the operator's own card may start from a preset."""
    figures = attrgetter("compute_capability", "sms", key)
    return isinstance(section, GpuSpec) and figures(section) in map(figures, gpu_presets().values())
