"""Messages to token ids, through the checkpoint's chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from adamk.checkpoint.conversation.chat_format import Dialect, Message, Tool, probe_text
from adamk.checkpoint.conversation.control_tokens import MARK, ControlTokens
from adamk.checkpoint.conversation.replies import ReplyFormat, Start
from adamk.checkpoint.tokenizer import Tokenizer, require_unicode
from adamk.errors import InputError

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
        self.dialect = dialect = Dialect(tokenizer)

        # Some models part their turns with added tokens that are not special. A reply may hold others, such as <think>.
        opening = self._added_in(dialect.probe("user"), dialect.probe("system", "user"))
        turns = self._added_in(dialect.probe("user", "assistant", "user", add_generation_prompt=True))
        reasoning = self._added_in(*dialect.reasoning or ())
        calls = self._added_in(dialect.probe_calls("v"), *ReplyFormat(None, dialect.calls).markers)
        calls = calls - reasoning if dialect.calls else set()
        self._reply_control = ControlTokens(tokenizer, tokenizer.special | opening | calls)
        self._control = ControlTokens(tokenizer, self._reply_control.tokens | turns | reasoning)

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Tool] = (),
    ) -> str:
        """The text for `encode`. `variables` are the template's own. Nothing that is given is dropped in silence."""
        variables, tools = self._control.marked_json([variables or {}, list(tools)])
        if taken := variables.keys() & _SETTINGS:
            raise InputError(f"{min(taken)} is a setting of transformers, not a variable of the chat template.")
        if tools and not self.dialect.calls:
            raise InputError(f"The chat template of {self._tokenizer.label} takes no tools in a form that adamk knows.")
        marked = [self._marked(message) for message in messages]
        text = self.dialect.render(marked, tools, variables, add_generation_prompt, continue_final_message)

        probes = [_probe(index, message) for index, message in enumerate(marked)]
        outline = self.dialect.render(probes, tools, variables, add_generation_prompt)
        shown = {part.partition("x")[0] for part in outline.split(MARK)}
        for index, message in enumerate(marked):
            if not shown.issuperset(_labels(index, message)):
                what = f"the tool calls of messages[{index}]" if "tool_calls" in message else f"messages[{index}]"
                raise InputError(
                    f"The chat template of {self._tokenizer.label} leaves out {what}, which has the role "
                    f"{message['role']}. Put its text into another message."
                )
        if variables.get("documents") and outline == self.dialect.render(
            probes, tools, variables | {"documents": None}, add_generation_prompt
        ):
            raise InputError(
                f"The chat template of {self._tokenizer.label} does not read documents. Put them into a message."
            )
        return text

    def encode(self, text: str) -> list[int]:
        """`text` is from `render`."""
        return self._control.encode(text)

    def reply_format(self, with_calls: bool) -> ReplyFormat | None:
        """None if a reply is all text."""
        form = ReplyFormat(self.dialect.reasoning, self.dialect.calls if with_calls else None)
        special = self._added_in(*form.markers) & self._tokenizer.special
        names = frozenset(self._tokenizer.added[token].content for token in special)
        return replace(form, special=names) if form.markers else None

    def reply_start(self, text: str, continued: str) -> Start:
        """`text` is from `render`, and `continued` is what the reply goes on from, if it does not start a turn."""
        if reasoning := self.dialect.reasoning:
            continued = self._reply_control.marked(continued)
            is_open = continued.rfind(reasoning.opener) > continued.rfind(reasoning.closer)
            if is_open or text.rstrip().endswith(reasoning.opener):
                return "reasoning"
        return "text" if continued else "turn"

    def _marked(self, message: Message) -> Message:
        require_unicode(content := message["content"])
        control = self._reply_control if message["role"] == "assistant" else self._control
        others = self._control.marked_json({key: it for key, it in message.items() if key not in ("role", "content")})
        return {"role": message["role"], "content": control.marked(content), **others}

    def _added_in(self, *texts: str) -> set[int]:
        added = self._tokenizer.added
        encode = partial(self._tokenizer.encode, special_tokens=False)
        names = {it: added[it].content.strip() for text in texts for it in encode(text) if it in added}
        # Some vocabularies have runs of white space, or digits, as added tokens.
        return {it for it, name in names.items() if name.strip("\N{LOWER ONE EIGHTH BLOCK}") and not name.isalnum()}


chat_template_of = lru_cache(maxsize=1)(ChatTemplate)
"""Learning what a template can do takes milliseconds."""


def _labels(index: int, message: Message) -> list[str]:
    """What must show of a message. Beside calls, many templates leave out the text, as they do earlier reasoning."""
    return [f"{index}.{place}" for place in range(len(message.get("tool_calls", ())))] or [str(index)]


def _probe(index: int, message: Message) -> Message:
    if "tool_calls" not in message:
        return {**message, "content": probe_text(index)}
    calls = [
        call | {"function": call["function"] | {"arguments": {"k": probe_text(label)}}}
        for call, label in zip(message["tool_calls"], _labels(index, message), strict=True)
    ]
    return {**message, "tool_calls": calls}
