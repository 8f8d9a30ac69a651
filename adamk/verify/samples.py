"""The tokens on which quality is measured: all of a file of text or chats, or else a few pages of prose."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path
from random import Random
from typing import Any

from adamk.checkpoint.conversation.chat import chat_template_of
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError

RANDOM_TOKENS = "random tokens"
PASS_TOKENS = 2048
"""The most in one pass of a model, and so in a chat that is not cut."""
_WINDOWS, _WINDOW_TOKENS = 4, 512
_LENGTHS, _RECALLED_TOKENS = (512, 4096, 32768), 128
_CHARACTERS_A_TOKEN = 8
"""More than any tokenizer's mean, so that a window's stretch of text is long enough."""
_RECORDS = '{"messages": [...]}, {"prompt": ..., "completion": ...} or {"text": ...}'


@dataclass(frozen=True)
class Window:
    tokens: Sequence[int]
    scored: Sequence[int]
    """The places of the tokens that are predicted, ascending from 1 or more."""

    @classmethod
    def of(cls, tokens: Sequence[int], first: int = 1) -> "Window":
        return cls(tokens, range(max(first, 1), len(tokens)))


@dataclass(frozen=True)
class Sample:
    label: str
    windows: list[Window]


def sample_of(
    tokenizer: Tokenizer | None, vocabulary: int, positions: int, file: Path | None = None, windows: int = _WINDOWS
) -> Sample:
    """Without a file, windows spread evenly over the English prose that comes with Python."""
    if file:
        if tokenizer is None:
            raise InputError("--text needs the model's tokenizer. Give --weights DIR with tokenizer.json in it.")
        return _checked(Sample(str(file), list(_windows_in(file, tokenizer, positions))), vocabulary)
    size = min(_WINDOW_TOKENS, positions)
    if tokenizer:
        text = _python_reference()
        starts = (len(text) * index // windows for index in range(windows))
        with suppress(InputError):  # from a tokenizer that is not for prose
            found = [Window.of(tokenizer.encode(text[at : at + size * _CHARACTERS_A_TOKEN])[:size]) for at in starts]
            return _checked(Sample("Python's language reference", found), vocabulary)
    random = Random(0)
    return Sample(RANDOM_TOKENS, [Window.of(random.choices(range(vocabulary), k=size)) for _ in range(windows)])


def long_texts(tokenizer: Tokenizer | None, vocabulary: int, positions: int, file: Path | None = None) -> Sample:
    """A window of each of a few lengths up to `positions`, whose end is scored.

    Half of what is scored repeats the window's opening, so that predicting it takes the oldest cached tokens.
    """
    sample = sample_of(tokenizer, vocabulary, positions, file, windows=-(-positions // _WINDOW_TOKENS))
    text = list(islice(cycle(token for window in sample.windows for token in window.tokens), positions))
    windows = []
    for length in (*(it for it in _LENGTHS if it < positions), positions):
        recalled = min(_RECALLED_TOKENS, length // 4)
        windows.append(Window.of(text[: length - recalled] + text[1 : 1 + recalled], length - max(2 * recalled, 1)))
    return Sample(sample.label, windows)


def read_records(path: Path) -> dict[str, Any]:
    """By what messages call each. A file of plain text is one record."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}.") from None
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return {str(path): {"text": text}}
    with suppress(ValueError, RecursionError):
        items = whole if isinstance(whole := json.loads(text), list) else [whole]
        return {f"{path}, record {number}": item for number, item in enumerate(items, 1)}
    records: dict[str, Any] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {f"{path}:{number}": json.loads(line)} if line.strip() else {}
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it nests too deeply")
            raise InputError(f"{path}:{number} is not valid JSON: {reason}. Each line must be {_RECORDS}.") from None
    return records


def _checked(sample: Sample, vocabulary: int) -> Sample:
    if not (windows := [it for it in sample.windows if it.scored]):
        raise InputError(f"{sample.label} is too short to predict a token of. Give --text a few pages, or replies.")
    if (largest := max(max(it.tokens) for it in windows)) >= vocabulary:
        raise InputError(f"The tokenizer gives the token {largest}, and the model has only {vocabulary}.")
    return Sample(sample.label, windows)


def _windows_in(file: Path, tokenizer: Tokenizer, positions: int) -> Iterator[Window]:
    opening = [token for token in tokenizer.encode("a")[:1] if token in tokenizer.special]
    for where, record in read_records(file).items():
        try:
            windows = _windows_of(record, tokenizer)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        is_text = record.keys().isdisjoint(("messages", "completion"))
        for window in windows:
            yield from _cut(window, min(_WINDOW_TOKENS if is_text else PASS_TOKENS, positions), opening)


def _windows_of(record: Any, tokenizer: Tokenizer) -> list[Window]:
    match record:
        case {"messages": list(messages)}:
            return _replies(messages, record.get("tools") or (), tokenizer)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _replies(prompt + completion, record.get("tools") or (), tokenizer, len(prompt))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return [_after(tokenizer.encode(prompt), tokenizer.encode(prompt + completion))]
        case {"text": str(text)}:
            return [Window.of(tokenizer.encode(text))]
    raise InputError(f"A record must be {_RECORDS}.")


def _after(prompt: list[int], whole: list[int]) -> Window:
    """The prompt's last token may join the first of what follows it."""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
    return Window.of(whole, len(list(shared)))


def _replies(given: list[Any], tools: Any, tokenizer: Tokenizer, first: int = 0) -> list[Window]:
    """Each of the assistant's messages, after the prompt that a server would make for it."""
    if not tokenizer.chat_template:
        raise InputError(f'{tokenizer.label} has no chat template. Give each record as {{"text": ...}}.')
    if not isinstance(tools, list | tuple):
        raise InputError("'tools' must be a list.")
    template, messages = chat_template_of(tokenizer), list(map(_message, given))
    windows: list[Window] = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        prompt = template.render(messages[:index], tools=tools)
        whole = template.render(messages[: index + 1], add_generation_prompt=False, tools=tools)
        window = _after(template.encode(prompt), template.encode(whole))
        # Most templates leave earlier turns as they were, and one pass then scores them all.
        if windows and window.tokens[: len(windows[-1].tokens)] == windows[-1].tokens:
            window = Window(window.tokens, sorted({*windows.pop().scored, *window.scored}))
        windows.append(window)
    if not windows:
        raise InputError("No message with the role assistant follows another, so there is no reply to score.")
    return windows


def _message(given: Any) -> Mapping[str, Any]:
    """Data sets write null for what a message lacks, and a call's arguments as the API does, in a string."""
    try:
        message: dict[str, Any] = {"content": ""}
        message |= {key: value for key, value in given.items() if value is not None}
        if isinstance(message["content"], list):
            message["content"] = "".join(part["text"] for part in message["content"])
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if isinstance(function["arguments"], str):
                function["arguments"] = json.loads(function["arguments"])
        if isinstance(message["role"], str) and isinstance(message["content"], str):
            return message
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise InputError("A message must have a role, text as its content, and any tool_calls as the chat API has them.")


def _cut(window: Window, size: int, opening: Sequence[int]) -> Iterator[Window]:
    """Each scored token is in one piece. A later piece begins as a text does, and then with the last one's end."""
    scored, start, lead = set(window.scored), 0, list[int]()
    while start + 1 < len(window.tokens):
        stop = min(start + size - len(lead), len(window.tokens))
        places = [len(lead) + place - start for place in range(start + 1, stop) if place in scored]
        yield Window([*lead, *window.tokens[start:stop]], places)
        start, lead = max(stop - 1, start + 1), list(opening[: max(size - 2, 0)])


def _python_reference() -> str:
    """Without its line breaks and indents."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())
