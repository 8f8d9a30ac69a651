"""Builds a catalogue from its file once, and keeps the result in adamk's cache."""

from array import array
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors
import tokenizers
from numpy.typing import NDArray

from adamk.artifact.encoding import digest_of
from adamk.catalogue.catalogue import Catalogue, ItemTree
from adamk.catalogue.encoder import ItemEncoder, ItemError
from adamk.catalogue.files import CatalogueFile
from adamk.catalogue.tree import PrefixTree
from adamk.checkpoint import tokenizer
from adamk.errors import InputError
from adamk.store.sealed import SealedCache

OnProgress = Callable[[float], None]
"""Gets the share of the file that has been read."""
_BATCH = 4096
_NO_ID = -1
_BUILT = SealedCache("catalogues", 2 << 30)


def stored_catalogue(file: CatalogueFile, encoder: ItemEncoder, on_progress: OnProgress | None = None) -> bytes:
    """For `Catalogue.from_bytes`."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(tokenizer.__file__)]
    code = [digest_of(b"".join(map(Path.read_bytes, sources))), tokenizers.__version__, safetensors.__version__]
    key = [code, file.format, file.digest, digest_of(encoder.settings.encode())]
    if (data := _BUILT.get(key)) is None:
        _BUILT.put(key, data := build_catalogue(file, encoder, on_progress).to_bytes())
    return data


def build_catalogue(file: CatalogueFile, encoder: ItemEncoder, on_progress: OnProgress | None = None) -> Catalogue:
    continuing, opening, items, count = _Paths(), _Paths(), file.items(), 0
    id_starts, id_bytes = array("q", [0]), bytearray()
    while batch := list(islice(items, _BATCH)):
        numbers = []
        for item in batch:
            numbers.append(_NO_ID if item.id is None else len(id_starts) - 1)
            if item.id is not None:
                id_bytes += item.id.encode()
                id_starts.append(len(id_bytes))
        contents = [item.content for item in batch]
        try:
            continuing.extend(zip(numbers, paths := encoder.continuing(contents), strict=True))
            if encoder.tokenizer.hides_first_space:
                opening.extend((numbers[index], path) for index, path in encoder.opening(contents, paths))
        except ItemError as error:
            raise file.error(batch[error.index].line, str(error)) from None
        count += len(batch)
        if on_progress:
            on_progress(min((batch[-1].line - 1) / file.lines, 1))
    if not count:
        raise InputError(f"{file.path} must hold at least one choice, and has only empty rows.")
    ids = np.frombuffer(id_starts, np.int64), np.frombuffer(id_bytes, np.uint8)
    try:
        trees = tuple(paths.tree(encoder.end_tokens, *ids) for paths in (continuing, opening) if paths.lengths)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None
    return Catalogue(file.digest, count, trees)


class _Paths:
    """End to end, at four bytes a token."""

    def __init__(self) -> None:
        self.tokens, self.lengths, self.id_numbers = array("i"), array("i"), array("i")

    def extend(self, paths: Iterable[tuple[int, list[int]]]) -> None:
        for id_number, tokens in paths:
            self.tokens.fromlist(tokens)
            self.lengths.append(len(tokens))
            self.id_numbers.append(id_number)

    def tree(self, end_tokens: frozenset[int], id_starts: NDArray[np.int64], id_bytes: NDArray[np.uint8]) -> ItemTree:
        tokens, lengths, numbers = (np.frombuffer(it, np.int32) for it in (self.tokens, self.lengths, self.id_numbers))
        tree, named = PrefixTree.of_joined(tokens, lengths, end_tokens), numbers != _NO_ID
        nodes, numbers = tree.last_nodes(tokens[named.repeat(lengths)], lengths[named]), numbers[named]
        order = np.lexsort((numbers, nodes))
        return ItemTree(tree.nodes, tree.depth, end_tokens, nodes[order], numbers[order], id_starts, id_bytes)
