"""Finds an artifact by folder or digest. The local store keeps each that was built or pulled here."""

import os
import re
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Content, blob_of
from adamk.artifact.folder import damaged, visible_names
from adamk.artifact.manifest import MANIFEST
from adamk.artifact.record import RECORD
from adamk.errors import InputError
from adamk.store import blobs
from adamk.store.places import adding, in_use, mark, place, store_folder
from adamk.store.writing import write_folder

_DIGEST = re.compile(r"sha256:([0-9a-f]{1,64})|([0-9a-f]{6,64})")


def open_artifact(ref: str | Path) -> Artifact:
    """`ref` is a folder, or a digest in the local store or a unique start of one. Every file is checked.

    `adamk.registry.obtain` also takes references and exported files.
    """
    if artifact := open_local(ref):
        return artifact
    raise InputError(why_no_artifact(ref))


def open_local(ref: str | Path) -> Artifact | None:
    """None if `ref` is neither an artifact's folder nor a digest."""
    if ref == "":
        raise InputError("The artifact's name is empty. Give the folder or the digest that `adamk deploy` printed.")
    path = Path(os.path.expanduser(ref))
    if os.path.lexists(path / MANIFEST) or os.path.exists(path / RECORD):
        return Artifact.from_folder(Path(os.path.abspath(path)))
    if digest := _DIGEST.fullmatch(str(ref).lower()):
        return open_stored(_whole_digest(digest[1] or digest[2]))
    return None


def open_stored(digest: str, whole: bool = True) -> Artifact:
    """The artifact counts as in use for as long as the result lives."""
    with ExitStack() as stack:
        stack.enter_context(in_use(digest))
        artifact = Artifact.from_folder(place("artifacts", digest), whole)
        if artifact.digest != digest:
            raise damaged(artifact.path, MANIFEST, "does not match the artifact's digest")
        weakref.finalize(artifact, stack.pop_all().close)
    return artifact


def keep(files: Mapping[str, Content]) -> None:
    """Puts an artifact's files, the manifest among them, into the local store."""
    digest = blob_of(files[MANIFEST]).digest
    with adding():
        write_folder(place("artifacts", digest), {path: blobs.add(content) for path, content in files.items()})
        mark("arrived", digest)


def _whole_digest(prefix: str) -> str:
    shelf = store_folder() / "artifacts"
    names = [name for name in visible_names(shelf) if name.startswith(prefix)]
    if not names:
        raise InputError(
            f"No artifact in the local store ({shelf}) has a digest that starts with {prefix}. "
            "Give the artifact's folder or its registry reference, or build it here with `adamk deploy`."
        )
    if len(names) > 1:
        raise InputError(f"Several digests start with {prefix}. Give more digits:{_listing(names)}")
    return f"sha256:{names[0]}"


def why_no_artifact(ref: str | Path) -> str:
    """With what may have been meant."""
    path = Path(os.path.expanduser(ref))
    if os.path.isdir(path):
        if not os.access(path, os.R_OK | os.X_OK):
            return f"Cannot read {path}: permission denied."
        if inside := _artifacts_in(path):
            return f"{path} is not an artifact, but a folder of them. Give one:{_listing(inside)}"
        if os.path.exists(path / "config.json"):
            return f"{path} is a checkpoint, not an artifact. Build one: adamk deploy model.source={path} +gpu=GPU"
        return f"{path} is not an artifact: it has no {MANIFEST}. Give the folder that `adamk deploy` printed."
    if os.path.exists(path):
        if path.suffix in (".yaml", ".yml"):
            return f"{path} is a deployment file, not an artifact. Build one: adamk deploy -f {path}"
        if path.suffix == ".lock":
            return f"{path} is a lock file, not an artifact. Give its digest, or HOST/REPOSITORY@DIGEST."
        folder = f"its folder, {path.parent}" if os.path.exists(path.parent / MANIFEST) else "the artifact's folder"
        return f"{path} is a file. Give {folder}."
    nearby = _artifacts_in(path.parent) or _artifacts_in(Path("artifacts"))
    alike = [other for other in nearby if Path(other).name.startswith(path.name)] or nearby
    hint = f"These exist:{_listing(alike)}" if alike else "Give the folder or the digest that `adamk deploy` printed."
    return f"There is no artifact at {path}. {hint}"


def _artifacts_in(folder: Path) -> list[str]:
    return [str(folder / name) for name in visible_names(folder) if os.path.exists(folder / name / RECORD)]


def _listing(items: list[str], most: int = 8) -> str:
    shown = items[:most] + ([f"and {len(items) - most} more"] if len(items) > most else [])
    return "".join(f"\n  {item}" for item in shown)
