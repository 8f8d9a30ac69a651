"""Finds an artifact's weights and tokenizer: in the folder given, its own layers, the build's folder, or on the hub."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.checkpoint import end_tokens_in
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.files import TEXT_FILES, VOCABULARIES, Files, choose_weight_files, some, stored_tensors
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.generation import generation_notes
from adamk.checkpoint.heads import has_mtp, head_of, match_head
from adamk.checkpoint.hub import open_repository
from adamk.checkpoint.quantisation.settings import SETTINGS_FILES
from adamk.checkpoint.tensors.accounting import Stored, find_tensors, scheme_in
from adamk.checkpoint.tensors.lora import adapter_of, text_folder
from adamk.checkpoint.tokenizer import Tokenizer, load_tokenizer
from adamk.errors import CheckError, InputError, UnavailableError
from adamk.graph import Graph
from adamk.graph.heads import DraftHead
from adamk.store.places import remembered_folder, remembered_weights

OTHER_WAYS = "Give the checkpoint's folder with --weights DIR, or use --weights random."


@dataclass(frozen=True)
class FoundWeights:
    """A folder that has been checked against the artifact."""

    folder: Folder
    tensors: Mapping[str, Stored]
    end_tokens: frozenset[int]
    """The folder's own. A preset does not know which fine-tuned weights it will be given."""
    notes: tuple[str, ...]
    hub_id: str | None
    """Set where the folder is a download."""


def find_weights(artifact: Artifact, given: str | Path | None) -> FoundWeights:
    hub_id = None
    if given == "":
        raise InputError(f"The weights' path is empty. {OTHER_WAYS}")
    if given is not None:
        folder = Folder(Path(os.path.expanduser(given)))
    elif known := artifact.own_weights() or remembered_weights(artifact.digest):
        folder = Folder(known)
    elif hub_id := artifact.hub_id:
        folder = _download(artifact, hub_id)
    else:
        raise UnavailableError(f"The artifact holds no weights, and this machine knows of none for it. {OTHER_WAYS}")
    tensors = with_adapter(artifact, artifact.whole_graph, _check(artifact, folder))
    notes = (*choose_weight_files(folder)[1], *_config_notes(artifact, folder), *generation_notes(folder))
    if scheme := scheme_in(folder, artifact.graph.dtype, artifact.model_config):
        notes += scheme.notes
    return FoundWeights(folder, tensors, frozenset(end_tokens_in(folder)), notes, hub_id)


def find_mtp(head: DraftHead, step: Graph, model: FoundWeights | None) -> FoundWeights | None:
    """In the folder of the model's weights, if they came from one."""
    if model and has_mtp(tensors := stored_tensors(model.folder, choose_weight_files(model.folder)[0])):
        return replace(model, tensors=match_head(head, step, tensors, model.folder.label))
    return None


def with_adapter(artifact: Artifact, graph: Graph, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
    adapter = adapter_of(artifact)
    return adapter.applied(graph, stored) if adapter else stored


class TokenizerSource:
    """Loads the tokenizer when it is first needed: token ids must work without one."""

    def __init__(self, artifact: Artifact, weights: FoundWeights | None) -> None:
        self._artifact = artifact
        self._weights = weights
        self._adapter = adapter_of(artifact)
        self._tokenizer: Tokenizer | None = None
        self._sought = False

    def at_hand(self) -> Tokenizer | None:
        """The tokenizer, if it is loaded already or lies intact in a folder that came with the artifact or weights."""
        if self._tokenizer is None and not self._sought:
            self._sought = True
            with suppress(InputError):
                self._tokenizer = self._local()
        return self._tokenizer

    @property
    def end_tokens(self) -> frozenset[int]:
        """Some chat checkpoints name the token that ends a turn only in the tokenizer's settings."""
        token = tokenizer.end_token if (tokenizer := self.at_hand()) else None
        return frozenset(() if token is None or token >= self._artifact.graph.vocabulary else (token,))

    def require(self, purpose: str = "A text prompt", other_way: str = "Or give token ids (--token-ids).") -> Tokenizer:
        try:
            self._tokenizer = self._tokenizer or self._local() or self._from_hub()
        except (InputError, UnavailableError) as error:
            raise type(error)(f"{purpose} needs the tokenizer. {error} {other_way}".strip()) from None
        return self._tokenizer

    def _local(self) -> Tokenizer | None:
        if self._adapter and not VOCABULARIES.isdisjoint(self._adapter.files.names):
            folder = text_folder(self._weights.folder if self._weights else None, self._adapter)
            return load_tokenizer(folder, self._artifact.model_config)
        if self._weights and VOCABULARIES & self._weights.folder.names:
            return self._open(self._weights.folder, self._weights.hub_id)
        for path in (self._artifact.own_weights(), remembered_folder(self._artifact.digest)):
            if path and VOCABULARIES & Folder(path).names:
                return self._open(Folder(path), None)
        return None

    def _from_hub(self) -> Tokenizer:
        if (built := self._artifact.text_files) is not None and not VOCABULARIES & built.keys():
            raise InputError(
                "The artifact was built from a checkpoint that has none. Put the model's tokenizer.json beside the "
                "weights, and deploy again."
            )
        advice = "Give --weights DIR with the model's tokenizer.json in it."
        if hub_id := self._artifact.hub_id:
            try:
                repository = open_repository(hub_id, self._artifact.revision)
                if VOCABULARIES & repository.names:
                    return self._open(repository.download(sorted(TEXT_FILES & repository.names)), hub_id)
            except UnavailableError as error:
                raise UnavailableError(f"{error} {advice}") from None
        where = f"{self._weights.folder.label} has none" if self._weights else "There is none for this artifact"
        raise InputError(f"{where}. {advice}")

    def _open(self, folder: Folder, hub_id: str | None) -> Tokenizer:
        if folder.path == self._artifact.own_weights():
            hub_id = self._artifact.hub_id
        else:
            _check_text_files(self._artifact, folder)
        own = _config(self._artifact, folder) if self._artifact.text_files is None else None
        folder = text_folder(folder, self._adapter) if self._adapter else folder
        return load_tokenizer(folder, own or self._artifact.model_config, hub_id)


def _download(artifact: Artifact, hub_id: str) -> Folder:
    try:
        repository = open_repository(hub_id, artifact.revision)
        _check(artifact, repository)  # From metadata, before gigabytes move.
        small = {"model.safetensors.index.json", *SETTINGS_FILES, *TEXT_FILES}
        return repository.download([*sorted(small & repository.names), *choose_weight_files(repository)[0]])
    except UnavailableError as error:
        raise UnavailableError(f"The weights are out of reach. {error} {OTHER_WAYS}") from None


def _config(artifact: Artifact, files: Files) -> dict[str, object] | None:
    """A draft head's is not compared: it has none but the weights of its build."""
    if "config.json" not in files.names or head_of(artifact.model_config):
        return None
    return canonical_config(files.json("config.json"), f"{files.label}/config.json")


def _check(artifact: Artifact, files: Files) -> Mapping[str, Stored]:
    config = _config(artifact, files)
    tensors: Mapping[str, Stored]
    if head := head_of(artifact.model_config):
        tensors = match_head(head, artifact.graph, stored_tensors(files, choose_weight_files(files)[0]), files.label)
    else:
        tensors = find_tensors(artifact.whole_graph, files, artifact.model_config)
    if isinstance(files, Folder) and files.path == artifact.own_weights():
        return tensors  # Opening the artifact checked them.
    if artifact.weight_files:
        _check_hashes(artifact, files)
        _check_text_files(artifact, files)
    elif config:
        require_same_model(artifact.model_config, config, f"{files.label}/config.json")
    return tensors


def _config_notes(artifact: Artifact, folder: Folder) -> tuple[str, ...]:
    """With the very weights of its build an artifact is right, but whoever edited config.json expects a change."""
    if artifact.weight_files and (config := _config(artifact, folder)):
        try:
            require_same_model(artifact.model_config, config, f"{folder.label}/config.json")
        except InputError as difference:
            return (f"{difference} This run keeps the artifact's settings.",)
    return ()


def _check_hashes(artifact: Artifact, files: Files) -> None:
    # By content, not by name: a renamed file is the same file.
    expected = {file.sha256.removeprefix("sha256:") for file in artifact.weight_files.values()}
    found = files.hashes(choose_weight_files(files)[0])
    if changed := [name for name, file in found.items() if file.sha256 not in expected]:
        raise CheckError(
            f"{files.label} holds other weights than the artifact was built for: the SHA-256 of {some(changed)} "
            "differs. Give the original folder with --weights, or build for these weights, which keeps the kernel: "
            f"repeat the deploy with {shlex.quote(f'model.source={files.label}')}."
        )


def _check_text_files(artifact: Artifact, files: Files) -> None:
    """A folder of weights alone may lack them, as the tokenizer can come from elsewhere."""
    if (built := artifact.text_files) is None:
        return
    found = files.hashes(sorted(TEXT_FILES.intersection(files.names)))
    names = {*found, *built} if VOCABULARIES & found.keys() else found.keys()
    differences = [
        f"{name} {'is missing' if name not in found else 'differs' if name in built else 'is new'}"
        for name in sorted(names)
        if found.get(name) != built.get(name)
    ]
    if differences:
        raise CheckError(
            f"{files.label} has another tokenizer, chat template or sampling defaults than the artifact was built "
            f"for: {some(differences)}. Restore the original files, or build for these, which keeps the kernel: "
            f"repeat the deploy with {shlex.quote(f'model.source={files.label}')}."
        )
