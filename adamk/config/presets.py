"""Finds the file behind a name such as `gpu: l20`: among the operator's files, or in the shipped conf/."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from adamk.config.nodes import Origin, suggestion
from adamk.errors import InputError
from adamk.presets import CONF

GROUPS = {
    "model": "For any other model, set model.source to a folder or a hub id.",
    "gpu": "For any other card, give the path of a YAML file that describes it.",
    "batch": "For batch sizes, write batch.sizes=[1,8].",
    "slo": "For a time per token, write slo.tpot_ms=25.",
    "pipeline": "For your own passes, give the path of a YAML file that lists them.",
}
"""The shipped groups in their order, each with the advice for a name that it lacks."""
LISTS = {"batch": "sizes", "pipeline": "passes"}
"""The key that a list sets, where it stands for a whole group."""
SUFFIXES = (".yaml", ".yml")
BRANDS = ("nvidia", "geforce", "rtx")
"""Words that a name may start with or leave out."""


def is_file_name(text: str) -> bool:
    return text.lower().endswith(SUFFIXES)


def options(group: str, roots: Sequence[Path] = (CONF,)) -> list[Path]:
    """A group's files, those of earlier roots first."""
    folders = [folder for root in roots for folder in (root / group, root / "conf" / group) if os.path.isdir(folder)]
    return [path for folder in folders for path in sorted(folder.glob("*")) if is_file_name(path.name)]


def names(group: str, roots: Sequence[Path] = (CONF,)) -> tuple[str, ...]:
    return tuple(sorted({path.stem for path in options(group, roots)}))


def find(name: str, files: Sequence[Path]) -> Path | None:
    """The first file called `name`; failing that, the first whose name is another spelling of it."""
    exact = [path for path in files if name in (path.stem, path.name)]
    loose = [path for path in files if spelling(path.stem) == spelling(name)]
    return next(iter(exact + loose), None)


def not_found(group: str, name: str, origin: Origin, files: Sequence[Path]) -> InputError:
    if not (stems := sorted({path.stem for path in files})):
        return origin.error(f"there is no folder {group}/ to choose from.{suggestion(group, GROUPS)}")
    message = f"there is no {group} called {name!r}.{suggestion(name, stems)} The choices are {', '.join(stems)}."
    return origin.error(f"{message} {GROUPS.get(group, '')}".rstrip())


def spelling(name: str) -> str:
    """One form for `rtx4090`, `4090` and `GeForce RTX 4090`. Dots count: 1.7b is not 17b."""
    return re.sub("^" + "".join(f"({word})?" for word in BRANDS), "", re.sub(r"[-_\s]", "", name.lower()))
