"""The OCI manifest, with ModelPack's media types. The SHA-256 of its bytes is the artifact's digest."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from adamk.artifact.content import Blob
from adamk.artifact.encoding import decode, encode
from adamk.errors import InputError

FORMAT_VERSION = 2
"""Raised when an older adamk would misread an artifact."""

MANIFEST = "manifest.json"
MODELPACK = "modelpack.json"
"""Where the manifest's config blob lies on disk."""
WEIGHTS = "weights"
"""The folder of the bundled weights and tokenizer. It is a checkpoint of its own."""
ADAPTER = "adapter"
"""The folder of `model.adapter`'s files."""
DRAFT = "draft"
"""The folder of a draft model. It is an artifact of its own, and the outer manifest lists all its files too."""
_CATALOGUE = re.compile(r"catalogues/[^/]+\.safetensors")

MAX_MANIFEST_BYTES = 4 << 20
"""What the OCI distribution specification asks registries to accept."""
_MAX_TENSORS_BYTES = 1 << 40
_MAX_FILE_BYTES = 256 << 20
_MAX_FILES_BYTES = 1 << 30
"""Every file but those with tensors may be read into memory whole, and all of them at once."""

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
ARTIFACT_TYPE = "application/vnd.cncf.model.manifest.v1+json"
_CONFIG_TYPE = "application/vnd.cncf.model.config.v1+json"
_PATH_KEY = "org.cncf.model.filepath"
_TITLE_KEY = "org.opencontainers.image.title"
"""The oras CLI names a pulled file by it."""
_VERSION_KEY = "adamk.format-version"

_PATH = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,7}", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_LAYER_TYPE = re.compile(r"application/vnd\.cncf\.model\.[a-z.]+\.v1\.raw")


def is_plain_path(path: str) -> bool:
    """Whether `path` stays inside a folder on any system: relative, and with no part that starts with a dot."""
    return _PATH.fullmatch(path) is not None


def is_bundled(path: str) -> bool:
    """Whether the file is a catalogue, or came from the model's checkpoint, adapter or draft. It may be large."""
    return is_own_weight(path.removeprefix(f"{DRAFT}/")) or is_adapter_file(path) or bool(_CATALOGUE.fullmatch(path))


def catalogue_path(name: str) -> str:
    return f"catalogues/{name}.safetensors"


def is_own_weight(path: str) -> bool:
    return path.startswith(f"{WEIGHTS}/")


def is_adapter_file(path: str) -> bool:
    return path.startswith(f"{ADAPTER}/")


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def size_limit(path: str) -> int:
    return _MAX_TENSORS_BYTES if _has_tensors(path) else _MAX_FILE_BYTES


def descriptor(media_type: str, blob: Blob) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": blob.digest, "size": blob.size}


def encode_manifest(config: Blob, layers: Mapping[str, Blob]) -> bytes:
    return encode(
        {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "artifactType": ARTIFACT_TYPE,
            "config": descriptor(_CONFIG_TYPE, config),
            "layers": [
                descriptor(_layer_type(path), blob) | {"annotations": {_PATH_KEY: path, _TITLE_KEY: path}}
                for path, blob in layers.items()
            ],
            "annotations": {_VERSION_KEY: str(FORMAT_VERSION)},
        }
    )


def is_adamk_manifest(document: Any) -> bool:
    annotations = document.get("annotations") if isinstance(document, dict) else None
    return isinstance(annotations, dict) and _VERSION_KEY in annotations


def format_version(document: Any, label: str) -> int:
    """Checked before the rest of a parsed manifest, which a newer format may lay out otherwise."""
    if not is_adamk_manifest(document):
        raise ValueError(f"it has no {_VERSION_KEY} annotation")
    version = int(decode(str, document["annotations"][_VERSION_KEY], _VERSION_KEY))
    if version > FORMAT_VERSION:
        raise InputError(
            f"{label} has artifact format {version}, and this adamk reads up to format {FORMAT_VERSION}. "
            "Upgrade adamk, or rebuild the artifact with this version."
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
    return version


def listed_files(document: Mapping[str, Any]) -> dict[str, Blob]:
    """What a parsed manifest lists, by path. It is untrusted: anything amiss is a ValueError."""
    files = {MODELPACK: described_blob(document.get("config"), "config")}
    for index, layer in enumerate(decode(list, document.get("layers"), "layers")):
        where = f"layers[{index}]"
        blob = described_blob(layer, where)
        path = decode(str, decode(dict, layer.get("annotations"), f"{where}.annotations").get(_PATH_KEY), where)
        if not is_plain_path(path):
            raise ValueError(f"{path!r} is not a plain path inside the artifact")
        if path in files or path == MANIFEST:
            raise ValueError(f"{path!r} is listed twice")
        if layer["annotations"].get(_TITLE_KEY, path) != path:
            raise ValueError(f"{path!r} has another path as its title")
        if not _LAYER_TYPE.fullmatch(decode(str, layer.get("mediaType"), f"{where}.mediaType")):
            raise ValueError(f"{path!r} is not a plain file but {layer['mediaType']!r:.80}, which could hold links")
        files[path] = blob
    _check_together(files)
    return files


def described_blob(data: Any, where: str) -> Blob:
    blob = decode(Blob, data, where)
    if not is_digest(blob.digest) or blob.size < 0:
        raise ValueError(f"{where} needs a SHA-256 digest and a size")
    return blob


def _check_together(files: Mapping[str, Blob]) -> None:
    folders = {str(folder).lower() for path in files for folder in PurePosixPath(path).parents}
    taken = {MANIFEST, WEIGHTS, *folders}
    sizes: dict[str, int] = {}
    for path, blob in files.items():
        if path.lower() in taken or path.lower().startswith(f"{MANIFEST}/"):
            raise ValueError(f"{path!r} clashes with another of its paths")
        taken.add(path.lower())
        if blob.size > size_limit(path):
            raise ValueError(f"{path!r} claims an absurd size, over {size_limit(path):,} bytes")
        if sizes.setdefault(blob.digest, blob.size) != blob.size:
            raise ValueError(f"{path!r} has another file's digest but not its size")
    if sum(blob.size for path, blob in files.items() if not _has_tensors(path)) > _MAX_FILES_BYTES:
        raise ValueError(f"its files without tensors claim an absurd size together, over {_MAX_FILES_BYTES:,} bytes")


def _has_tensors(path: str) -> bool:
    return is_bundled(path) and path.endswith(".safetensors")


def _layer_type(path: str) -> str:
    kind = (
        "weight" if _has_tensors(path) else "weight.config" if path.startswith("model/") or is_bundled(path) else "code"
    )
    return f"application/vnd.cncf.model.{'dataset' if _CATALOGUE.fullmatch(path) else kind}.v1.raw"
