"""Turns items into the tokens with which the model writes them."""

import json
import sys
from collections.abc import Collection, Sequence
from functools import cached_property

from tokenizers import Tokenizer as Backend

from adamk.catalogue.files import Content
from adamk.catalogue.tree import PrefixTree
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError


class ItemError(InputError):
    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class ItemEncoder:
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int], context: int = sys.maxsize
    ) -> None:
        """An item must leave room for a prompt in `context`."""
        self._context = context
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.end_tokens = frozenset(token for token in end_tokens if token < vocabulary)

    @cached_property
    def settings(self) -> str:
        """As JSON, all that decides an item's tokens."""
        return json.dumps([self.tokenizer.backend.to_str(), self.vocabulary, sorted(self.end_tokens), self._context])

    @classmethod
    def of_settings(cls, settings: str) -> "ItemEncoder":
        backend, *rest = json.loads(settings)
        return cls(Tokenizer(Backend.from_str(backend), {}, None, "the tokenizer"), *rest)

    def tree(self, items: Sequence[Content], continues: bool) -> PrefixTree:
        """`continues` says whether the output follows other text."""
        if not all(items):
            raise InputError("No choice may be empty.")
        paths = self.continuing(items)
        if not continues and self.tokenizer.hides_first_space:
            paths = [path for _, path in self.opening(items, paths)]
        return PrefixTree.of(paths, self.end_tokens)

    def continuing(self, items: Sequence[Content]) -> list[list[int]]:
        """Each item's tokens where it follows other text."""
        return self._encode(items, range(len(items)))

    def opening(self, items: Sequence[Content], continuing: Sequence[list[int]]) -> list[tuple[int, list[int]]]:
        """The ways in which each item can start a text, where the tokenizer `hides_first_space`. With its index.

        Whether a model starts with such a space depends on what its template ends with, and both read alike.
        """
        words = {
            index: item
            for index, item in enumerate(items)
            if isinstance(item, str) and continuing[index][0] not in self.tokenizer.added
        }
        spaced = self._encode([f" {item}" for item in words.values()], list(words))
        bare = (each for each in enumerate(continuing) if not words.get(each[0], "").startswith(" "))
        return [*zip(words, spaced, strict=True), *bare]

    def _encode(self, items: Sequence[Content], indexes: Sequence[int]) -> list[list[int]]:
        encoded = self.tokenizer.encode_continuations([item for item in items if isinstance(item, str)])
        spelt = zip(encoded, self.tokenizer.literal.decode_continuations(encoded), strict=True)
        paths = []
        for index, item in zip(indexes, items, strict=True):
            tokens, text = next(spelt) if isinstance(item, str) else (item, item)
            if text != item:
                fault = f"its tokens read {text!r:.80}. Spell it that way, or leave it out"
            elif min(tokens) < 0 or max(tokens) >= self.vocabulary:
                fault = f"it has a token outside the model's vocabulary, 0 to {self.vocabulary - 1}"
            elif not self.end_tokens.isdisjoint(tokens):
                fault = f"it holds the end token {min(self.end_tokens.intersection(tokens))}. Leave that out"
            elif len(tokens) >= self._context:
                fault = f"its {len(tokens):,} tokens leave no room for a prompt in a context of {self._context:,}"
            else:
                paths.append(tokens)
                continue
            raise ItemError(index, f"The model cannot write the choice {item!r:.80}: {fault}.")
        return paths
