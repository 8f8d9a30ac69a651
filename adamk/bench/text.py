"""The text that the cost of quantisation is measured on."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError

_WINDOWS, _WINDOW_TOKENS = 4, 512
_CHARACTERS_A_TOKEN = 8
"""More than any tokenizer's mean, so that a window's stretch of text is long enough."""


@dataclass(frozen=True)
class Sample:
    label: str
    windows: list[list[int]]
    """All of one length."""


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}.") from None


def sample_of(tokenizer: Tokenizer | None, vocabulary: int, positions: int, file: Path | None = None) -> Sample:
    """Windows spread evenly over the file, or else over the English prose that comes with Python."""
    size = min(_WINDOW_TOKENS, positions)
    if file:
        if tokenizer is None:
            raise InputError("--text needs the model's tokenizer. Give --weights DIR with tokenizer.json in it.")
        return Sample(str(file), _windows(read_text(file), tokenizer, vocabulary, size))
    if tokenizer:
        with suppress(InputError):  # from a tokenizer that is not for prose
            return Sample("Python's language reference", _windows(_python_reference(), tokenizer, vocabulary, size))
    random = Random(0)
    return Sample("random tokens", [random.choices(range(vocabulary), k=size) for _ in range(_WINDOWS)])


def _windows(text: str, tokenizer: Tokenizer, vocabulary: int, size: int) -> list[list[int]]:
    stretch = size * _CHARACTERS_A_TOKEN
    count = min(max(len(text) // stretch, 1), _WINDOWS)
    starts = (len(text) * index // count for index in range(count))
    windows = [tokenizer.encode(text[start : start + stretch])[:size] for start in starts]
    if (shortest := min(map(len, windows))) < 2:
        raise InputError("The text is too short to predict a token of. Give --text a few pages.")
    if (largest := max(map(max, windows))) >= vocabulary:
        raise InputError(f"The tokenizer gives the token {largest}, and the model has only {vocabulary}.")
    return [window[:shortest] for window in windows]


def _python_reference() -> str:
    """Without its line breaks and indents."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())
