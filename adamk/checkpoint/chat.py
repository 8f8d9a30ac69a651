"""Messages to token ids, through the checkpoint's chat template. What a template can do is learnt by rendering it.

Only the template may write a control token. One that is typed into a message gets a mark after its first character,
which the template carries into its text. The mark comes out again when the text is encoded, with the typed token as
plain text.
"""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

from adamk.checkpoint.tokenizer import Tokenizer, require_unicode
from adamk.errors import InputError

Message = Mapping[str, str]

_MARK = f"{secrets.randbelow(10**30):030}"
"""Digits, since they come through trimming, escaping and changes of case."""
_SETTINGS = frozenset({
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "max_length",
    "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize",
    "tokenizer_kwargs", "tools", "truncation",
})  # fmt: skip
"""transformers' own arguments, which share a namespace with the template's variables."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"The tokenizer of {tokenizer.label} has no chat template. Give the prompt as plain text.")
        self._tokenizer = tokenizer
        # A template for text and images may read only a list of parts.
        self._takes_parts = False
        self._takes_parts = _probe_text(0) not in self._probe("user")
        self._takes_parts &= _probe_text(0) in self._probe("user")

        # Many templates write out whatever role they are given, which does not mean that the model knows it.
        known, unknown = self._probe("developer", "user"), self._probe("bystander", "user")
        echoed = known.lower() == unknown.lower().replace("bystander", "developer")
        self._roles = {} if _probe_text(0) in known and not echoed else {"developer": "system"}

        # Some models part their turns with added tokens that are not special. A reply may hold others, such as <think>.
        opening = self._probe("user") + self._probe("system", "user")
        turns = self._probe("user", "assistant", "user", add_generation_prompt=True)
        self._reply_control = _Finder(tokenizer, tokenizer.special | self._added_in(opening))
        self._control = _Finder(tokenizer, self._reply_control.tokens | self._added_in(turns))

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """The text for `encode`. `variables` are the template's own. Nothing that is given is dropped in silence."""
        variables = self._marked(variables or {})
        if taken := variables.keys() & _SETTINGS:
            raise InputError(f"{min(taken)} is a setting of transformers, not a variable of the chat template.")
        marked = []
        for message in messages:
            require_unicode(message["content"])
            role = self._roles.get(message["role"], message["role"])
            finder = self._reply_control if role == "assistant" else self._control
            marked.append({key: finder.marked(text) for key, text in message.items()} | {"role": role})
        text = self._render(marked, variables, add_generation_prompt, continue_final_message)

        probes = [message | {"content": _probe_text(index)} for index, message in enumerate(marked)]
        outline = self._render(probes, variables, add_generation_prompt)
        shown = {part.partition("x")[0] for part in outline.split(_MARK)}
        if dropped := [index for index in range(len(probes)) if str(index) not in shown]:
            raise InputError(
                f"The chat template of {self._tokenizer.label} leaves out messages[{dropped[0]}], which has the role "
                f"{messages[dropped[0]]['role']}. Put its text into another message."
            )
        if variables.get("documents") and outline == self._render(
            probes, variables | {"documents": None}, add_generation_prompt
        ):
            raise InputError(
                f"The chat template of {self._tokenizer.label} does not read documents. Put them into a message."
            )
        return text

    def encode(self, text: str) -> list[int]:
        """`text` is from `render`."""
        control, found = self._control.tokens, self._control.find(text)
        if _MARK not in text:
            tokens = self._tokenizer.encode(text, special_tokens=False)
            # A normalizer can make a control token of other characters, such as full-width ones.
            if Counter(filter(control.__contains__, tokens)) <= Counter(token for token, _, _ in found):
                return tokens
        parts, done = [], 0
        for token, start, end in found:
            if not text.startswith(_MARK, start + 1):
                parts += [text[done:start].replace(_MARK, ""), _alias(token)]
                done = end
        parts.append(text[done:].replace(_MARK, ""))
        backend, numbers = self._aliased
        aliased = backend.encode_batch_fast(["".join(parts)], add_special_tokens=False)[0].ids
        return [each for token in aliased for each in ([numbers[token]] if token in numbers else self._as_text(token))]

    @cached_property
    def _aliased(self) -> tuple[Backend, dict[int | None, int]]:
        """An encoder that knows control tokens only by names that nobody can type, and the real ids of its own."""
        added = {
            token: AddedToken(_alias(token), lstrip=it.lstrip, rstrip=it.rstrip, normalized=False)
            if token in self._control.tokens
            else it
            for token, it in self._tokenizer.added.items()
        }
        backend = self._tokenizer.variant(added.values())
        return backend, {backend.token_to_id(it.content): token for token, it in added.items()}

    def _as_text(self, token: int) -> list[int]:
        """A Unigram vocabulary finds a control token in plain text too. It is then spelt letter by letter."""
        if token not in self._control.tokens:
            return [token]
        letters = self._tokenizer.encode_continuations(list(self._tokenizer.added[token].content))
        return [each for letter in letters for each in letter]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        return self._control.marked(value) if isinstance(value, str) else value

    def _added_in(self, text: str) -> set[int]:
        added = self._tokenizer.added
        tokens = self._tokenizer.encode(text, special_tokens=False)
        # Some vocabularies have runs of white space, or digits, as added tokens.
        return {it for it in tokens if it in added and (name := added[it].content.strip()) and not name.isalnum()}

    def _probe(self, *roles: str, add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses these roles."""
        with suppress(InputError):
            messages = [{"role": role, "content": _probe_text(index)} for index, role in enumerate(roles)]
            text = self._render(messages, {}, add_generation_prompt)
            return "" if "'text'" in text else text
        return ""

    def _render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool = False,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        chat: list[Any] = list(messages)
        if self._takes_parts:
            chat = [{**it, "content": [{"type": "text", "text": it["content"]}]} for it in messages]
        try:
            rendered = render_jinja_template(
                [chat],
                chat_template=self._tokenizer.chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **{**self._tokenizer.names, **variables},
            )
        except Exception as error:  # A template can raise anything.
            reason = str(error).replace(_MARK, "")
            raise InputError(f"The chat template of {self._tokenizer.label} failed: {reason}") from None
        return str(rendered[0][0])


chat_template_of = lru_cache(maxsize=1)(ChatTemplate)
"""Learning what a template can do takes milliseconds."""


class _Finder:
    """Finds tokens by their names, in one pass and without the GIL, however many there are."""

    def __init__(self, tokenizer: Tokenizer, tokens: Iterable[int]) -> None:
        self.tokens = frozenset(tokens)
        names = {tokenizer.added[token].content: token for token in self.tokens}
        self._backend = Backend(models.WordLevel({"": 0}, unk_token=""))
        self._backend.add_tokens([AddedToken(name, normalized=False) for name in names])
        self._numbers = {self._backend.token_to_id(name): token for name, token in names.items()}

    def find(self, text: str) -> list[tuple[int, int, int]]:
        """Each token, with where it starts and ends."""
        (found,) = self._backend.encode_batch([text])
        return [(self._numbers[it], *span) for it, span in zip(found.ids, found.offsets, strict=True) if it]

    def marked(self, text: str) -> str:
        cuts = [start + 1 for _, start, _ in self.find(text)]
        return _MARK.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))


def _probe_text(index: int) -> str:
    return f"{_MARK}{index}x"


def _alias(token: int) -> str:
    return f"<{_MARK}:{token}>"
