"""From whatever names an artifact to a checked copy of it on this machine."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Blob, Content
from adamk.artifact.encoding import digest_of
from adamk.artifact.folder import DamagedError
from adamk.artifact.manifest import MANIFEST, format_version, is_adamk_manifest, is_bundled, is_digest, listed_files
from adamk.artifact.store import keep, open_local, open_stored, why_no_artifact
from adamk.errors import AdamkError, CheckError, InputError, UnavailableError
from adamk.registry.access import Access
from adamk.registry.reference import Reference, is_reference
from adamk.registry.repository import Repository
from adamk.registry.signatures import Signature, as_files, find_signatures, kept_signatures
from adamk.registry.sources import Source, find_layout
from adamk.registry.transfers import Reached, TransferProgress, move_all
from adamk.store import blobs
from adamk.store.places import adding, mark, place, store_folder
from adamk.store.writing import cannot_write, discard, write_file, write_folder, write_into

if TYPE_CHECKING:
    from adamk.registry.cosign import PublicKey


def obtain(
    name: str | Path | Reference,
    access: Access | None = None,
    *,
    key: Path | None = None,
    new_signatures: bool = False,
    progress: TransferProgress | None = None,
) -> Artifact:
    """`name` is a folder, a digest in the store, an exported file or a registry reference.

    With `key`, a cosign public key, the artifact must be signed by it. A digest that the store holds costs no request,
    unless the key needs a signature that the store lacks, or `new_signatures` asks to look for more.
    """
    pull = _Pull(_read_key(key) if key else None, progress or TransferProgress())
    if not isinstance(name, Reference):
        if artifact := open_local(name):
            if artifact.path.resolve() == place("artifacts", artifact.digest).resolve():
                artifact = open_stored(artifact.digest)  # Named by its folder, it is no less in use.
            if pull.key:
                advice = "Sign it in its registry, and pull it again with --key: that keeps the signature beside it."
                pull.key.require(artifact.digest, kept_signatures(artifact.path, artifact.digest), str(name), advice)
            return artifact
        if found := find_layout(str(name)):
            return pull.run(*found, new_signatures=True)
        if not isinstance(name, str) or not is_reference(name):
            raise InputError(why_no_artifact(name))
        name = Reference.parse(name)
    with closing(Repository(name, access or Access())) as repository:
        if name.digest:
            return pull.run(repository, name.digest, new_signatures)
        return pull.by_tag(repository, replace(name, tag=name.tag or "latest"))


def fetch_description(reference: Reference | str, access: Access | None = None) -> Artifact:
    """The artifact without its bundled weights and tokenizer, which are not downloaded."""
    reference = Reference.parse(reference) if isinstance(reference, str) else reference
    if reference.digest and (found := _stored(reference.digest, whole=False) or _described(reference.digest)):
        return found
    with closing(Repository(reference, access or Access())) as repository, _writing_store():
        manifest = _manifest(repository, reference.digest or reference.tag or "latest")
        listed = {
            name: blob for name, blob in checked_listing(manifest, str(reference)).items() if not is_bundled(name)
        }
        folder = place("descriptions", digest_of(manifest))
        write_folder(folder, {**_download(repository, listed, TransferProgress()), MANIFEST: manifest})
        with _refusing(folder, str(reference)):
            return Artifact.from_folder(folder, whole=False)


@dataclass(frozen=True)
class _Pull:
    key: "PublicKey | None"
    progress: TransferProgress

    def by_tag(self, repository: Repository, reference: Reference) -> Artifact:
        """Only the registry knows what a tag names now, so the store never answers for it."""
        assert reference.tag is not None
        note, before = place("tags", digest_of(f"{repository.label}:{reference.tag}".encode())), None
        with suppress(OSError, ValueError):
            before = text if is_digest(text := note.read_text("ascii")) else None
        try:
            manifest = _manifest(repository, reference.tag)
        except UnavailableError as error:
            if before and place("artifacts", before).exists():
                error.add_note(f"What the tag named at the last pull needs no registry: {reference.pinned(before)}")
            raise
        artifact = self.run(repository, reference.tag, True, manifest)
        if before and before != artifact.digest:
            self.progress.note(f"The tag {reference.tag} has moved since the last pull, when it named {before}.")
        with suppress(OSError):
            write_file(note, artifact.digest.encode())
        return artifact

    def run(self, source: Source, name: str, new_signatures: bool, manifest: bytes | None = None) -> Artifact:
        if manifest is None and not is_digest(name):
            manifest = _manifest(source, name)
        digest = name if manifest is None else digest_of(manifest)
        label = f"{source.label}{'@' if is_digest(name) else ':'}{name}"
        if artifact := _stored(digest):
            signatures = self._signatures(source, digest, label, kept_signatures(artifact.path, digest), new_signatures)
            with suppress(OSError):
                write_into(artifact.path, as_files(signatures))
            mark("arrived", digest)
            return artifact
        manifest = manifest or _manifest(source, digest)
        listed = checked_listing(manifest, label)
        signatures = self._signatures(source, digest, label, [], True)  # Before gigabytes move.
        with _writing_store():
            keep({**_download(source, listed, self.progress), **as_files(signatures), MANIFEST: manifest})
            with _refusing(place("artifacts", digest), label):
                return open_stored(digest)

    def _signatures(
        self, source: Source, digest: str, label: str, kept: list[Signature], look: bool
    ) -> list[Signature]:
        """Raises unless they satisfy the key. Without a key they are still kept, for a later check offline."""
        if self.key and not self.key.signed(digest, kept):
            signatures = kept + find_signatures(source, digest)
            self.key.require(digest, signatures, label, "Sign it with `cosign sign --key`.")
            return signatures
        try:
            return kept + find_signatures(source, digest) if look else kept
        except AdamkError as error:
            self.progress.note(f"Could not look for signatures. {error}")
            return kept


def _read_key(path: Path) -> "PublicKey":
    from adamk.registry.cosign import PublicKey  # Here, so that only --key imports the cryptography library.

    return PublicKey(path)


def _manifest(source: Source, name: str) -> bytes:
    if (manifest := source.manifest(name)) is None:
        raise source.missing(name)
    return manifest


def _stored(digest: str, whole: bool = True) -> Artifact | None:
    """None for a damaged one too, which the pull then repairs."""
    with suppress(CheckError):
        if os.path.isdir(place("artifacts", digest)):
            return open_stored(digest, whole)
    return None


def _described(digest: str) -> Artifact | None:
    with suppress(AdamkError):
        if (artifact := Artifact.from_folder(place("descriptions", digest), whole=False)).digest == digest:
            return artifact
    return None


@contextmanager
def _refusing(folder: Path, label: str) -> Iterator[None]:
    """Every byte has just been checked, so a fault lies in what was pushed, and no other pull would mend it."""
    try:
        yield
    except DamagedError as error:
        with suppress(OSError):
            discard(folder)
        raise CheckError(f"{label} is not a valid artifact: {error.fault}. Build and push it again.") from None


@contextmanager
def _writing_store() -> Iterator[None]:
    try:
        with adding():
            yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(store_folder(), "ADAMK_CACHE", error) from error


def checked_listing(manifest: bytes, label: str) -> dict[str, Blob]:
    try:
        document = json.loads(manifest)
        if not is_adamk_manifest(document):
            kind = isinstance(document, dict) and (document.get("artifactType") or document.get("mediaType"))
            raise InputError(f"{label} is not an adamk artifact: another tool made it ({kind or 'no type'!s:.80}).")
        format_version(document, label)
        return listed_files(document)
    except (ValueError, RecursionError) as error:
        raise CheckError(f"The manifest of {label} is refused: {error}.") from error


def _download(source: Source, listed: Mapping[str, Blob], progress: TransferProgress) -> dict[str, Content]:
    names = {blob: name for name, blob in listed.items()}
    _require_room(sum(blob.size - blobs.bytes_at_hand(blob) for blob in names))
    arrived = {}

    def fetch(blob: Blob, reached: Reached) -> None:
        def read_from(position: int) -> Iterator[bytes]:
            for chunk in source.read(blob, position):
                reached(position := position + len(chunk), len(chunk))
                yield chunk

        def waiting() -> None:
            reached(blobs.bytes_at_hand(blob), 0)

        try:
            arrived[blob] = blobs.stored(blob) or blobs.receive(blob, read_from, waiting)
        except blobs.WrongContentError:
            raise CheckError(
                f"{names[blob]} from {source.label} does not match its digest, {blob.digest}, and was discarded. "
                "It is damaged there, or on the way."
            ) from None

    move_all(f"Pulling from {source.label}", names, fetch, progress)
    return {name: arrived[blob] for name, blob in listed.items()}


def _require_room(needed: int) -> None:
    store_folder().mkdir(parents=True, exist_ok=True)
    if needed > (free := shutil.disk_usage(store_folder()).free):
        raise UnavailableError(
            f"The artifact needs {needed / 2**20:,.0f} MiB more in {store_folder()}, and {free / 2**20:,.0f} MiB are "
            "free. Free some space, with `adamk prune` for one, or change ADAMK_CACHE."
        )
