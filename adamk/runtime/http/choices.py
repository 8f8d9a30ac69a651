"""The lists that an output can be restricted to: the operator's catalogues, and those that requests bring."""

from collections.abc import Mapping
from functools import lru_cache

from adamk.catalogue.catalogue import Catalogue
from adamk.catalogue.encoder import ItemEncoder
from adamk.catalogue.tree import PrefixTree
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.runtime.http.problems import invalid
from adamk.runtime.http.schema import Body
from adamk.runtime.serving.api import Service

_WAYS = ("structured_outputs", "guided_choice", "choice_list")
_REMEMBERED_LISTS = 8


class ChoiceLists:
    def __init__(self, service: Service, tokenizer: Tokenizer) -> None:
        self.catalogues: Mapping[str, Catalogue] = {}
        encoder = ItemEncoder(tokenizer, service.artifact.graph.vocabulary, service.end_tokens)
        self._remembered = lru_cache(_REMEMBERED_LISTS)(lambda _, strings, continues: encoder.tree(strings, continues))

    def named(self, body: Body) -> Catalogue | None:
        if len(ways := _ways(body)) > 1:
            raise invalid(ways[1], f"Give only one of {' and '.join(ways)}.")
        if body.choice_list is None:
            return None
        if body.choice_list not in (catalogues := self.catalogues):
            known = f"It has {', '.join(catalogues)}." if catalogues else "Start it with --choice-list NAME=FILE."
            raise invalid("choice_list", f"The server has no choice_list {body.choice_list[:80]!r}. {known}")
        return catalogues[body.choice_list]

    def of(self, body: Body, continues: bool, scope: str) -> PrefixTree | None:
        """A list that was sent, which is remembered in `scope`. `continues` says whether the output follows text."""
        strings = body.structured_outputs.choice if body.structured_outputs else body.guided_choice
        try:
            return self._remembered(scope, tuple(strings), continues) if strings else None
        except InputError as error:
            (way,) = _ways(body)
            raise invalid(way, f"{way}: {error}") from None


def _ways(body: Body) -> list[str]:
    return [name for name in _WAYS if getattr(body, name) is not None]
