"""Where the local store keeps what, by digest. It also remembers where each artifact's weights lay at the build."""

import os
from pathlib import Path
from typing import Literal

from adamk.cache import cache_folder
from adamk.store.writing import write_file

Shelf = Literal["artifacts", "blobs", "descriptions", "leases", "arrived", "served", "weights", "tags"]


def store_folder() -> Path:
    return cache_folder().absolute() / "store"


def place(shelf: Shelf, digest: str) -> Path:
    return store_folder() / shelf / digest.removeprefix("sha256:")


def remember_folder(digest: str, folder: Path) -> None:
    write_file(place("weights", digest), os.fsencode(folder.absolute()))


def remembered_folder(digest: str) -> Path | None:
    """The checkpoint folder that this machine built the artifact from, if it is still there."""
    try:
        folder = Path(os.fsdecode(place("weights", digest).read_bytes()))
        return folder if folder.is_absolute() and folder.is_dir() else None
    except OSError:
        return None


def remembered_weights(digest: str) -> Path | None:
    """That folder, if it holds weights now. It need not have at the build."""
    folder = remembered_folder(digest)
    return folder if folder and any(folder.glob("*.safetensors")) else None
