"""The lock file: what a deployment file last built, and from what."""

import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from adamk.artifact.encoding import default_of, digest_of
from adamk.checkpoint.config import config_file
from adamk.compiler.inputs import Change, Inputs, changes
from adamk.config import gpu_presets, presets
from adamk.config.nodes import Origin
from adamk.config.schema import Digest, Flag, Label, Section
from adamk.config.validate import validate
from adamk.config.yaml_text import parse, read_file, to_yaml
from adamk.errors import InputError
from adamk.spec import Deployment, GpuSpec
from adamk.store.writing import write_file
from adamk.version import __version__

FORMAT_KEY, FORMAT = "adamk_lock", 2
SUFFIX = ".lock"
_MARK = "# Written by `adamk deploy`"
_HEADER = f"{_MARK}. Commit it, and do not edit it. `adamk deploy --locked` checks it.\n"
_REMEDY = "Restore the lock file, or write it anew with `adamk deploy --update`."


class Lock(Section):
    """Within its sections every value is text, as it stands in the file."""

    adamk_lock: Literal["1", "2"]
    digest: Digest
    kernel_digest: Digest
    follows: Label | None = None
    """`model.revision` as it was written. `config` has the commit that it led to."""
    draft_follows: Label | None = None
    """The same for `speculation.revision`."""
    adapter_follows: Label | None = None
    """The same for `model.adapter_revision`."""
    overridden: Flag = False
    """Whether the command line had overrides."""
    tools: dict[str, Any]
    checkpoint: dict[str, Any]
    config: dict[str, Any]

    def pin(self, deployment: Deployment) -> Deployment:
        """At the locked commit, unless the deployment now asks for another model or revision."""
        speculation, draft = deployment.speculation, self.config.get("speculation")
        if isinstance(draft, dict) and (speculation.draft, speculation.revision) == (
            draft.get("draft"),
            self.draft_follows,
        ):
            deployment = replace(deployment, speculation=replace(speculation, revision=draft.get("revision")))
        model, locked = deployment.model, self.config.get("model")
        if not isinstance(locked, dict):
            return deployment
        if model.adapter and (model.adapter, model.adapter_revision) == (locked.get("adapter"), self.adapter_follows):
            model = replace(model, adapter_revision=locked.get("adapter_revision"))
            deployment = replace(deployment, model=model)
        if (model.source, model.revision) != (locked.get("source"), self.follows):
            return deployment
        # A preset never asks the hub for a commit, unless its weights are bundled.
        reads_hub = model.architecture is None or deployment.bundle_weights
        commit = locked.get("revision")
        pinned = reads_hub and isinstance(commit, str)
        return replace(deployment, model=replace(model, revision=commit)) if pinned else deployment

    def stale(self, inputs: Inputs) -> list[Change]:
        if self.adamk_lock == "1":  # It lists a tokenizer's files only where they are bundled.
            bundled = {name: digest for name, digest in inputs.bundled.items() if name != "chat_template.json"}
            inputs = replace(inputs, bundled=bundled, text_files={})
        now = _as_text(_sections(inputs))
        config = _as_text(_with_later_keys(self.config, inputs.deployment))
        earlier = config != self.config or self.tools.get("adamk") != __version__
        if earlier and _gained_passes(config.get("pipeline"), now["config"]["pipeline"]):
            config["pipeline"] = now["config"]["pipeline"]
        return changes(config | {"checkpoint": self.checkpoint}, now["config"] | {"checkpoint": now["checkpoint"]})


def lock_path(file: Path | None) -> Path | None:
    """None without a deployment file, and for a pipe, which has no folder."""
    if file is None or not os.path.isfile(file) or re.match("/dev/(stdin|fd/)|/proc/", str(file)):
        return None
    if file.suffix == SUFFIX:
        raise InputError(f"{file} is a lock file. Give the deployment file beside it.")
    return file.with_suffix(SUFFIX) if file.suffix.lower() in (".yaml", ".yml") else Path(f"{file}{SUFFIX}")


def read_lock(path: Path) -> Lock | None:
    """None if there is none yet."""
    if not os.path.lexists(path):
        return None
    require_ours(path)
    try:
        tree, _ = read_file(path)
        if tree.get(FORMAT_KEY) is None:
            raise InputError(f"{path} has no {FORMAT_KEY}.")
        return validate(Lock, tree)
    except InputError as error:
        error.add_note(_REMEDY)
        raise


def require_ours(path: Path) -> None:
    """Neither another tool's .lock file nor a later adamk's may be written over.

    Every format will name its number under `FORMAT_KEY`. It is found without parsing, so damage cannot hide it. Nor
    can the encoding: the key is ASCII, which UTF-16 only pads with zero bytes.
    """
    try:
        with path.open("rb") as file:
            data = file.read(1 << 20)
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    text = data.replace(b"\0", b"").decode("ascii", errors="ignore")
    if data.strip() and FORMAT_KEY not in text and _MARK not in text:
        raise InputError(
            f"{path} is not a lock file of adamk, which needs that name. Move it, or rename the YAML file."
        )
    for found in re.finditer(rf"""(?m)^[ {{]*["']?{FORMAT_KEY}["']?: *["']?([0-9]{{1,9}})""", text):
        if int(found[1]) > FORMAT:
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(
                f"{path}:{line}: a newer adamk wrote this lock, in format {found[1]}. adamk {__version__} reads up to "
                f"format {FORMAT}. Upgrade adamk; or, to go back to this version, delete the lock and deploy again."
            )


def lock_text(inputs: Inputs, result: Mapping[str, Any]) -> str:
    """`result` has the fields of `Lock` that `inputs` do not give."""
    return _HEADER + to_yaml({FORMAT_KEY: FORMAT, **result, **_sections(inputs)})


def lock_of(text: str) -> Lock:
    return validate(Lock, parse(text, lambda _: Origin("the lock", Path())))


def write_lock(path: Path, text: str) -> None:
    write_file(Path(os.path.realpath(path)), text.encode())


def _sections(inputs: Inputs) -> dict[str, Any]:
    """A model's config.json and a pass's options are free text, and may hold a path of the machine that built."""
    config = inputs.config()
    return {
        "checkpoint": _digested(inputs.checkpoint()),
        "config": config | {"pipeline": _without_paths(config["pipeline"])},
    }


def _digested(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    draft = {"draft": _digested(checkpoint["draft"])} if "draft" in checkpoint else {}
    return {**checkpoint, "config": digest_of(config_file(checkpoint["config"])), **draft}


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    return digest_of(os.fsencode(value)) if isinstance(value, str) and os.path.isabs(value) else value


def _as_text(values: Mapping[str, Any]) -> Any:
    return parse(to_yaml(values), lambda _: Origin("the lock", Path())).plain()


def _with_later_keys(locked: Any, value: Any) -> Any:
    """`locked` is a part of a lock's config, and `value` the same part of the deployment now.

    A lock spells out every key that its release knew. One that it lacks gets what adamk supplies unasked.
    """
    if isinstance(locked, list) and isinstance(value, tuple) and len(locked) == len(value):
        return list(map(_with_later_keys, locked, value))
    if not isinstance(locked, Mapping) or not is_dataclass(value):
        return locked
    completed = dict(locked)
    for field in fields(value):
        now, default = getattr(value, field.name), default_of(field)
        if field.name in locked:
            completed[field.name] = _with_later_keys(locked[field.name], now)
        elif is_dataclass(now) and is_dataclass(default):
            completed[field.name] = _with_later_keys({}, now)
        elif now is not None and (now == default or _from_preset(value, field.name)):
            completed[field.name] = now
        elif default not in (MISSING, None):
            completed[field.name] = default
    return completed


def _gained_passes(locked: Any, now: Mapping[str, Any]) -> bool:
    """Whether the pipeline is a shipped one with all the locked passes, in order. Both are text, as in a lock."""
    before = locked.get("passes") if isinstance(locked, Mapping) else None
    if not isinstance(before, list) or len(before) >= len(now["passes"]):
        return False
    shipped = (read_file(path)[0].plain() for path in presets.options("pipeline"))
    later = iter(now["passes"])
    return all(entry in later for entry in before) and now in shipped


def _from_preset(section: Any, key: str) -> bool:
    """By figures and not by name, since the operator's own card may start from a preset."""
    figures = attrgetter("compute_capability", "sms", key)
    return isinstance(section, GpuSpec) and figures(section) in map(figures, gpu_presets().values())
