"""Which of a checkpoint's files `bundle_weights` puts into the artifact."""

from collections.abc import Mapping
from dataclasses import replace

from adamk.artifact.content import Blob, Content, OnDisk
from adamk.artifact.manifest import WEIGHTS, is_plain_path, size_limit
from adamk.artifact.record import WeightFile
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.checkpoint import end_tokens_in
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config, config_file
from adamk.checkpoint.files import TEXT_FILES, Files, choose_weight_files, stored_tensors
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.quantisation.settings import settings_in
from adamk.errors import InputError

_INDEX = "model.safetensors.index.json"


def with_weights(checkpoint: Checkpoint) -> Checkpoint:
    """A preset gains the tensors, the end tokens and the commit of its source. No weights are downloaded."""
    if checkpoint.source is None:
        checkpoint = _from_preset(checkpoint)
    if not checkpoint.tensors:
        where = checkpoint.source.label if checkpoint.source else "the model, which has no source,"
        raise InputError(
            f"bundle_weights is true, but {where} holds no weights. "
            "Set model.source to a checkpoint with safetensors files, or set bundle_weights to false."
        )
    return checkpoint


def bundled_hashes(checkpoint: Checkpoint) -> Mapping[str, WeightFile]:
    """The files that are bundled as they are, by name. Give it what `with_weights` gave. No weights are downloaded."""
    assert checkpoint.source is not None
    weights = checkpoint.weight_files()
    beside = TEXT_FILES | ({_INDEX} if "model.safetensors" not in weights else set())
    return {**weights, **checkpoint.source.hashes(sorted(beside.intersection(checkpoint.source.names)))}


def bundled_files(checkpoint: Checkpoint) -> dict[str, Content]:
    """By path in the artifact. This is where weights from the hub are downloaded."""
    checkpoint = with_weights(checkpoint)
    hashes = bundled_hashes(checkpoint)
    for name, file in hashes.items():
        if not is_plain_path(name):
            raise InputError(f"Cannot bundle {name!r}. Rename it with only letters, digits and _ . + -, 100 at most.")
        if file.size > size_limit(f"{WEIGHTS}/{name}"):
            raise InputError(f"Cannot bundle {name}: it has {file.size:,} bytes, which no host would accept.")
    assert checkpoint.source is not None
    folder = checkpoint.source.download(hashes)
    files: dict[str, Content] = {f"{WEIGHTS}/config.json": config_file(checkpoint.config)}
    for name, file in hashes.items():
        with folder.open(name):  # Explains Git LFS pointers and broken links.
            files[f"{WEIGHTS}/{name}"] = OnDisk(folder.path / name, Blob(f"sha256:{file.sha256}", file.size))
    return files


def _from_preset(preset: Checkpoint) -> Checkpoint:
    files: Files
    if preset.folder:
        files = Folder(preset.folder)
    elif preset.hub_id:
        from adamk.checkpoint.hub import open_repository  # The hub's client takes a quarter of a second to import.

        files = open_repository(preset.hub_id, preset.revision)
        preset = replace(preset, revision=files.commit)
    else:
        return preset
    if "config.json" in files.names:
        where = f"{files.label}/config.json"
        require_same_model(preset.config, canonical_config(files.json("config.json"), where), where)
    tensors = stored_tensors(files, choose_weight_files(files)[0])
    ends = tuple(sorted({*preset.end_tokens, *end_tokens_in(files)}))
    return replace(preset, source=files, tensors=tensors, end_tokens=ends).with_settings(*settings_in(files))
