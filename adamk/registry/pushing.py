"""Pushes an artifact: the blobs that the registry lacks, then the manifest, which makes it visible."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

from adamk.artifact.artifact import Artifact
from adamk.artifact.content import Blob, Content, blob_of
from adamk.artifact.encoding import digest_of
from adamk.artifact.manifest import MANIFEST, MODELPACK
from adamk.errors import CheckError, InputError
from adamk.registry.access import Access
from adamk.registry.parallel import in_parallel
from adamk.registry.progress import Progress
from adamk.registry.reference import Reference, is_tag
from adamk.registry.repository import Repository
from adamk.registry.signatures import Signature, as_files, kept_signatures, signature_tag
from adamk.registry.uploads import Upload


def push(
    artifact: Artifact,
    reference: Reference | str,
    access: Access | None = None,
    *,
    move_tag: bool = False,
    chunk_bytes: int | None = None,
    progress: Progress | None = None,
) -> Reference:
    """Gives the reference with the digest, and with the tag that was written, if any.

    Without a tag or a digest, the tag is the artifact's version. Signatures that came with the artifact go too.
    """
    reference = _destination(artifact, Reference.parse(reference) if isinstance(reference, str) else reference)
    progress = progress or Progress()
    signatures = kept_signatures(artifact.path, artifact.digest)
    files = {name: content for name, content in artifact.folder.contents().items() if name != MANIFEST}
    files |= {name: data for name, data in as_files(signatures).items() if not name.endswith(".json")}
    with closing(Repository(reference, access or Access(), "pull,push")) as repository:
        _guard_tag(repository, reference, move_tag, None)
        _upload(repository, files, chunk_bytes, progress)
        present = blob_of(files[MODELPACK])
        before = _guard_tag(repository, reference, move_tag, present)  # Again: an upload takes minutes.
        if before != artifact.digest:
            stays = reference.tag not in (None, "latest") and not move_tag
            repository.put_manifest(reference.tag or artifact.digest, artifact.folder.manifest, only_if_free=stays)
            if stays:
                _guard_tag(repository, reference, move_tag, present)
            if before:
                progress.note(f"The tag {reference.tag} has been moved. It named {before}.")
        _attach(repository, artifact.digest, signatures, present)
    return reference


def version_tag(artifact: Artifact) -> str | None:
    tag = artifact.record.deployment.version.replace("+", "_")  # As Helm spells a version's build metadata.
    return tag if is_tag(tag) else None


def _destination(artifact: Artifact, reference: Reference) -> Reference:
    if reference.digest not in (None, artifact.digest):
        raise CheckError(f"Cannot push to {reference}: the artifact's digest is {artifact.digest}.")
    tag = reference.tag or (None if reference.digest else version_tag(artifact))
    if not tag and not reference.digest:
        version = artifact.record.deployment.version
        raise InputError(f"The artifact's version, {version!r}, cannot be a tag. Give one: {reference}:TAG")
    return replace(reference, tag=tag, digest=artifact.digest)


def _guard_tag(repository: Repository, reference: Reference, move_tag: bool, present: Blob | None) -> str | None:
    """What the tag names now."""
    manifest = repository.before_writing(reference.tag, present) if reference.tag else None
    current = None if manifest is None else digest_of(manifest)
    if current not in (None, reference.digest) and not move_tag and reference.tag != "latest":
        raise CheckError(
            f"The tag {reference.tag} in {repository.label} already names other content, {current}. "
            "Give the deployment a new version, push to another tag, or add --move-tag."
        )
    return current


def _upload(repository: Repository, files: Mapping[str, Content], chunk_bytes: int | None, progress: Progress) -> None:
    names = {blob_of(content): name for name, content in files.items()}

    def send(name: str, check: Callable[[], None]) -> None:
        blob = blob_of(files[name])

        def sent(position: int, count: int) -> None:
            check()
            progress.reached(blob, position, count)

        if not repository.has(blob):
            Upload(repository.session, name, files[name], sent).run(chunk_bytes)
        progress.reached(blob, blob.size)

    progress.begin(f"Pushing to {repository.label}", names)
    in_parallel(send, (names[blob] for blob in sorted(names, key=lambda blob: -blob.size)))
    progress.end()


def _attach(repository: Repository, digest: str, signatures: list[Signature], present: Blob) -> None:
    tag = signature_tag(digest)
    for signature in reversed(signatures):
        if signature.is_referrer:
            repository.add_referrer(digest, signature.manifest, signature.entry(), present)
        elif (merged := signature.merged_into(held := repository.before_writing(tag, present))) != held:
            repository.put_manifest(tag, merged)
