"""Turns the choices that a caller gives into a prefix tree."""

import operator
import os
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from adamk.artifact.manifest import catalogue_path
from adamk.catalogue.build import OnProgress, stored_catalogue
from adamk.catalogue.catalogue import Catalogue
from adamk.catalogue.encoder import ItemEncoder
from adamk.catalogue.files import CatalogueFile
from adamk.catalogue.tree import PrefixTree
from adamk.errors import InputError
from adamk.runtime.model import Model

Choices = str | os.PathLike[str] | Iterable[str | Sequence[int]]
"""The name of a catalogue in the artifact, a catalogue's file, or items as text or token ids."""
_Items = tuple[str | tuple[int, ...], ...]
_REMEMBERED = 4


class ChoiceTrees:
    """It remembers the last few, so that a loop of searches builds and uploads its tree once."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._of_items = lru_cache(_REMEMBERED)(self._build)
        self._catalogue = lru_cache(_REMEMBERED)(self._open)

    def of(self, choices: Choices, continues: bool, on_progress: OnProgress | None = None) -> PrefixTree:
        """`continues` says whether the output follows other text."""
        if isinstance(choices, str) and choices in self._model.artifact.catalogues:
            return self._catalogue(choices).tree(continues)
        if isinstance(choices, str | os.PathLike):
            path = Path(os.path.expanduser(choices)).absolute()
            if not os.path.isfile(path):
                names = ", ".join(self._model.artifact.catalogues) or "none"
                raise InputError(
                    f"{os.fspath(choices)!r:.200} is neither a file nor one of the artifact's catalogues ({names})."
                )
            status = path.stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns
            return self._catalogue(path, version, on_progress).tree(continues)
        try:
            items = tuple(item if isinstance(item, str) else tuple(map(operator.index, item)) for item in choices)
        except TypeError:
            raise InputError("choices must be a list, each of whose items is text or a list of token ids.") from None
        return self._of_items(items, continues)

    @cached_property
    def _encoder(self) -> ItemEncoder:
        tokenizer = self._model.tokenizers.require("A list of text, or a catalogue's file,", "Or give token ids.")
        return ItemEncoder(tokenizer, self._model.artifact.graph.vocabulary, self._end_tokens)

    @property
    def _end_tokens(self) -> list[int]:
        ends = self._model.end_tokens | self._model.tokenizers.end_tokens
        return [token for token in ends if token < self._model.artifact.graph.vocabulary]

    def _build(self, items: _Items, continues: bool) -> PrefixTree:
        paths = [item for item in items if not isinstance(item, str)]
        if len(paths) == len(items):
            return PrefixTree.of(paths, self._end_tokens)
        return self._encoder.tree([item if isinstance(item, str) else list(item) for item in items], continues)

    def _open(self, source: str | Path, version: object = None, on_progress: OnProgress | None = None) -> Catalogue:
        """`version` tells a file from the one that it has replaced."""
        if isinstance(source, str):
            return Catalogue.from_bytes(self._model.artifact.read(catalogue_path(source)))
        return Catalogue.from_bytes(stored_catalogue(CatalogueFile.read(source), self._encoder, on_progress))
