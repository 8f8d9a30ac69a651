"""The commented deployment file that `adamk init` writes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import wrap
from typing import Any

from pydantic import BaseModel

from adamk.config.deployment import gpu_presets, load_deployment, model_presets, record_file
from adamk.config.emit import to_yaml
from adamk.config.resolved import resolved
from adamk.config.schema import SECTIONS, Config
from adamk.config.yaml_text import parse_override

SCHEMA_FILE = "adamk.schema.json"
_EXAMPLES = {"model": "llama7b", "gpu": "l20"}
_HEADER = f"""\
# yaml-language-server: $schema={SCHEMA_FILE}
#
# `adamk plan -f FILE` says whether this fits and how fast it should be. `adamk deploy -f FILE` builds it, and writes
# a lock file to commit beside it. For another environment, start a file with `defaults: [THIS_FILE]`, and add what
# differs. null asks for a key's default.
"""


def starter(overrides: Sequence[str], folder: Path) -> str:
    """For a file in `folder` that loads as `overrides` do. A model or a GPU that they leave open gets an example."""
    keys = [parse_override(text)[0] for text in overrides]
    choosing = [("model",), ("model", "source"), ("gpu",), ("gpu", "compute_capability")]
    chosen = {key[0] for key in keys if key in choosing}
    overrides = [*(f"{group}={name}" for group, name in _EXAMPLES.items() if group not in chosen), *overrides]
    values = resolved(load_deployment(overrides), record_file(overrides, None), folder)
    if values["name"] == values["model"]["name"]:
        values["name"] = None

    shipped = {"model": model_presets(), "gpu": tuple(gpu_presets())}
    presets = {group: name for group, names in shipped.items() if (name := values[group]["name"]) in names}
    plain = resolved(load_deployment([f"{group}={name}" for group, name in (_EXAMPLES | presets).items()]), None, None)
    defaults = []
    for group in shipped:
        changes = _changes(plain[group], values[group]) if group in presets else None
        if changes is None:
            implied = {"name": Path(values[group].get("source") or "").name}
            values[group] = {key: value for key, value in values[group].items() if value != implied.get(key)}
        elif changes:
            defaults.append({group: presets[group]})
            values[group] = changes
        else:
            values[group] = presets[group]
    if values["pipeline"] == plain["pipeline"]:
        values["pipeline"] = "default"

    listed = [to_yaml({"defaults": defaults})] if defaults else []
    return "\n".join([_HEADER, *listed, *_commented(Config, values, shipped)])


def _changes(preset: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keys to write over a preset. None for another source, which would drop the preset's architecture."""
    changes = {key: value for key, value in section.items() if value != preset[key]}
    return None if changes.keys() & {"source", "architecture"} else changes


def _commented(kind: type[BaseModel], values: Mapping[str, Any], presets: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        if name not in values:
            continue
        listing = f" The presets are {', '.join(presets[name])}." if name in presets else ""
        comment = "".join(f"# {line}\n" for line in wrap(f"{field.description}{listing}", 114, break_on_hyphens=False))
        if name in SECTIONS and isinstance(values[name], Mapping):
            inner = "".join(_commented(SECTIONS[name], values[name], {}))
            yield f"{comment}{name}:\n" + re.sub("(?m)^(?=.)", "  ", inner)
        else:
            yield comment + to_yaml({name: values[name]})
