"""An artifact knows its weights by hash. Where they lay at the build is remembered outside it, on this machine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from adamk.artifact.places import place
from adamk.artifact.writing import write_file
from adamk.checkpoint import WeightFile


@dataclass(frozen=True)
class WeightIndex:
    """model/weights.json."""

    files: Mapping[str, WeightFile]
    """By name. Empty for a build without weights."""
    tensors: Mapping[str, tuple[int, ...]]
    """The shape of every tensor that the graph reads."""
    text_files: Mapping[str, WeightFile] | None = None
    """The tokenizer, the chat template and the sampling defaults beside the weights. Format 1 has no record of them."""


def remember_folder(digest: str, folder: Path) -> None:
    write_file(place("weights", digest), os.fsencode(folder.absolute()))


def remembered_folder(digest: str) -> Path | None:
    try:
        folder = Path(os.fsdecode(place("weights", digest).read_bytes()))
        return folder if folder.is_absolute() and folder.is_dir() else None
    except OSError:
        return None
