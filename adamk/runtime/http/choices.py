"""Lists of strings that an output can be restricted to, as prefix trees of their tokens."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.http.problems import invalid
from adamk.runtime.http.schema import Body
from adamk.runtime.serving.api import Service
from adamk.runtime.serving.tree import PrefixTree

_WAYS = ("structured_outputs", "guided_choice", "choice_list")
_REMEMBERED_LISTS = 8


class ChoiceLists:
    def __init__(self, service: Service, tokenizer: Tokenizer, named: Mapping[str, Sequence[str]]) -> None:
        self._vocabulary = service.artifact.graph.vocabulary
        self._end_tokens = {token for token in service.end_tokens if token < self._vocabulary}
        self._tokenizer = tokenizer
        self._remembered = lru_cache(_REMEMBERED_LISTS)(lambda _, strings, continues: self._tree(strings, continues))
        self._named = {}
        for name, strings in named.items():
            try:
                opening = self._tree(strings, continues=False)
                continuing = self._tree(strings, continues=True) if tokenizer.hides_first_space else opening
            except InputError as error:
                raise InputError(f"--choice-list {name}: {error}") from None
            self._named[name] = opening, continuing

    def of(self, body: Body, continues: bool, scope: str) -> PrefixTree | None:
        """`continues` says whether the output follows other text. A list that was sent is remembered in `scope`."""
        ways = [name for name in _WAYS if getattr(body, name) is not None]
        if len(ways) > 1:
            raise invalid(ways[1], f"Give only one of {' and '.join(ways)}.")
        if body.choice_list is not None:
            if body.choice_list not in self._named:
                known = f"It has {', '.join(self._named)}." if self._named else "Start it with --choice-list NAME=FILE."
                raise invalid("choice_list", f"The server has no choice_list {body.choice_list[:80]!r}. {known}")
            return self._named[body.choice_list][continues]
        strings = body.structured_outputs.choice if body.structured_outputs else body.guided_choice
        try:
            return self._remembered(scope, tuple(strings), continues) if strings else None
        except InputError as error:
            raise invalid(ways[0], f"{ways[0]}: {error}") from None

    def _tree(self, strings: Sequence[str], continues: bool) -> PrefixTree:
        if not continues and self._tokenizer.hides_first_space:
            # Whether a model starts with such a space depends on what its template ends with, and both read alike.
            strings = [*(f" {it}" for it in strings), *(it for it in strings if not it.startswith(" "))]
        choices = self._tokenizer.encode_continuations(strings)
        for string, tokens, text in zip(strings, choices, self._tokenizer.decode_continuations(choices), strict=True):
            if text != string:
                raise InputError(
                    f"The model cannot write the choice {string[:80]!r}: its tokens read {text[:80]!r}. "
                    "Spell it that way, or leave it out."
                )
            if max(tokens) >= self._vocabulary:
                raise InputError(f"The choice {string[:80]!r} has a token outside the model's vocabulary.")
        return PrefixTree(choices, self._end_tokens)


def read_choices(path: Path) -> list[str]:
    """A JSON list of strings if the name ends in .json, and else one choice a line. Blank lines are passed over."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        choices = json.loads(text) if path.suffix == ".json" else [line for line in text.split("\n") if line.strip()]
    except OSError as error:
        raise InputError(f"Cannot read the choices in {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the choices in {path}: {error}.") from None
    if not isinstance(choices, list) or not choices or not all(isinstance(each, str) and each for each in choices):
        raise InputError(f"{path} must hold at least one choice, and each must be a string that is not empty.")
    return choices
