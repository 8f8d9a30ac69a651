"""A deployment's catalogues as layers of its artifact. No pass sees them, so a new one changes no kernel."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from adamk.artifact.manifest import catalogue_path
from adamk.catalogue.files import CatalogueFile
from adamk.checkpoint import Checkpoint
from adamk.compiler.pass_runner import Progress
from adamk.errors import InputError
from adamk.spec import Deployment, Target


def open_catalogues(deployment: Deployment, checkpoint: Checkpoint) -> dict[str, CatalogueFile]:
    if deployment.catalogues and not checkpoint.text_folder():
        raise InputError(
            "catalogues need a tokenizer that the artifact's digest covers. Set model.source to a checkpoint with "
            "weights and a tokenizer, or bundle_weights=true for a preset. Or give `adamk serve` a --choice-list."
        )
    return {name: CatalogueFile.read(Path(file)) for name, file in deployment.catalogues.items()}


def recorded(files: Mapping[str, CatalogueFile]) -> dict[str, str]:
    """`Deployment.catalogues` as an artifact records it."""
    return {name: f"{file.format}@{file.digest}" for name, file in files.items()}


def with_room_for_trees(target: Target, layers: Mapping[str, bytes]) -> Target:
    """In whole MiB, so that a day's changes seldom move the plan. A server holds two copies of one that it replaces."""
    if not layers:
        return target
    from adamk.catalogue.catalogue import Catalogue

    sizes = [sum(tree.nodes.nbytes for tree in Catalogue.from_bytes(data).trees) for data in layers.values()]
    return replace(target, catalogue_bytes=-(-(sum(sizes) + max(sizes)) // 2**20) * 2**20)


def catalogue_layers(
    files: Mapping[str, CatalogueFile], checkpoint: Checkpoint, target: Target, progress: Progress
) -> dict[str, bytes]:
    """By path in the artifact."""
    if not files:
        return {}
    from adamk.catalogue.build import stored_catalogue
    from adamk.catalogue.encoder import ItemEncoder
    from adamk.checkpoint.tokenizer import load_tokenizer

    folder = checkpoint.text_folder()
    assert folder
    tokenizer = load_tokenizer(folder, checkpoint.config, checkpoint.hub_id)
    end_tokens = {token for token in (*checkpoint.end_tokens, tokenizer.end_token) if token is not None}
    encoder, layers = ItemEncoder(tokenizer, checkpoint.config["vocab_size"], end_tokens, target.max_context), {}
    for name, file in files.items():
        progress.begin("catalogue")
        layers[catalogue_path(name)] = data = stored_catalogue(file, encoder, progress.advance)
        progress.end(f"{name}: {len(data) / 2**20:,.1f} MiB")
    return layers
