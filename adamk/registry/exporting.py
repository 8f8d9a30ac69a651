"""Takes an artifact out of the store with its signatures: into a folder, or into one file."""

import json
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Content, blob_of, chunks
from adamk.artifact.encoding import encode
from adamk.artifact.folder import strays, visible_names
from adamk.artifact.manifest import ARTIFACT_TYPE, MANIFEST, MANIFEST_TYPE, descriptor, is_adamk_manifest, listed_files
from adamk.artifact.record import RECORD
from adamk.checkpoint.files import some
from adamk.errors import InputError
from adamk.registry.pushing import version_tag
from adamk.registry.signatures import FOLDER, as_files, kept_signatures, signature_tag
from adamk.registry.sources import INDEX, MARKER, NAME_KEY, blob_path, encode_index
from adamk.registry.transfers import TransferProgress
from adamk.store.places import store_folder
from adamk.store.writing import cannot_write, differing, without_writers, write_into


def copy_to(artifact: Artifact, folder: Path) -> None:
    """Makes `folder` itself the artifact's folder. An artifact that it held is replaced; nothing else is."""
    files = {**as_files(kept_signatures(artifact.path, artifact.digest)), **artifact.folder.contents()}
    try:
        if folder.resolve().is_relative_to(store_folder().resolve()) and folder.resolve() != artifact.path.resolve():
            raise InputError(f"{folder} lies inside the local store. Give --out another folder.")
        with without_writers(folder):  # Files that another pull is writing would look like the operator's.
            held = _held_files(folder, files)
            in_the_way = [*differing(folder, files), *strays(folder, files)]
            taken = [path for path in in_the_way if path not in held and _is_taken(folder, path)]
        if taken:
            raise InputError(
                f"{folder} holds {some(taken)}, which the artifact would displace. "
                "Move that away, or give --out a folder of its own: that very folder becomes the artifact."
            )
        write_into(folder, files, [path for path in held if path not in files])
    except OSError as error:
        raise cannot_write(folder, "--out", error) from error


def archive(artifact: Artifact, progress: TransferProgress) -> Iterator[bytes]:
    """An OCI image layout as a tar file, piece by piece. The same artifact gives the same bytes."""
    manifest = artifact.folder.manifest
    tag = version_tag(artifact) or "latest"
    entry = descriptor(MANIFEST_TYPE, blob_of(manifest)) | {"artifactType": ARTIFACT_TYPE}
    entries = [entry | {"annotations": {NAME_KEY: tag}}]
    contents: list[Content] = list(artifact.folder.contents().values())
    signatures = kept_signatures(artifact.path, artifact.digest)
    entries += [signature.entry() for signature in signatures if signature.is_referrer]
    for latest in [signature for signature in signatures if not signature.is_referrer][-1:]:
        entries.append(latest.entry() | {"annotations": {NAME_KEY: signature_tag(artifact.digest)}})
    for signature in signatures:
        contents += [signature.manifest, *signature.blobs.values()]

    blobs = {blob_path(blob_of(content).digest): content for content in contents}
    members = {MARKER: encode({"imageLayoutVersion": "1.0.0"}), INDEX: encode_index(entries)}
    progress.begin("Exporting", map(blob_of, contents))
    for name, content in (*members.items(), *sorted(blobs.items())):
        blob, header, position = blob_of(content), tarfile.TarInfo(name), 0
        header.size = blob.size
        yield header.tobuf(tarfile.PAX_FORMAT)
        for chunk in chunks(content):
            yield chunk
            if name in blobs:
                progress.reached(blob, position := position + len(chunk), len(chunk))
        yield bytes(-blob.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
    progress.end()


def _held_files(folder: Path, coming: Iterable[str]) -> list[str]:
    """Those of the artifact that `folder` holds, as far as they can be told."""
    signatures = [f"{FOLDER}/{name}" for name in visible_names(folder / FOLDER)]
    try:
        if is_adamk_manifest(document := json.loads((folder / MANIFEST).read_bytes())):
            return [MANIFEST, *listed_files(document), *signatures]
    except (OSError, ValueError, RecursionError):
        pass
    # The record is written first and the manifest last, so this is a pull that was killed.
    return [*coming, *signatures] if (folder / RECORD).is_file() else []


def _is_taken(folder: Path, path: str) -> bool:
    above = (folder / parent for parent in Path(path).parents[:-1])
    return os.path.lexists(folder / path) or any(parent.is_symlink() or parent.is_file() for parent in above)
