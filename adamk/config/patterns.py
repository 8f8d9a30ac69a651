"""The text that each reader in scalars.py takes, as a regular expression that Python and JavaScript read alike."""

import re
from collections.abc import Iterable

from adamk.config import cards, scalars


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def any_case(text: str, between: str = "") -> str:
    """JSON Schema has no flag for ignoring case."""
    return between.join(
        f"[{each}{each.upper()}]" if "a" <= each <= "z" else re.sub(r"([\\^$.*+?()[\]{}|])", r"\\\1", each)
        for each in text
    )


def _words(words: Iterable[str]) -> str:
    return either(map(any_case, words))


def _spaced(pattern: str) -> str:
    return f" *{pattern} *"


def _whole(digits: Iterable[Iterable[str]]) -> str:
    return _spaced(r"\+?0*" + either("_?".join(number) for number in digits) + r"(?:\.0+)?")


def count(most: int) -> str:
    """The numbers from 1 to `most`: those with fewer digits, then those that fall below it at each place."""
    limit = str(most)
    numbers = [list(limit)]
    if len(limit) > 1:
        numbers.append([f"[1-9](?:_?[0-9]){{0,{len(limit) - 2}}}"])
    for place, digit in enumerate(map(int, limit)):
        if digit > (least := 0 if place else 1):
            numbers.append([*limit[:place], f"[{least}-{digit - 1}](?:_?[0-9]){{{len(limit) - place - 1}}}"])
    return _whole(numbers)


def among(numbers: Iterable[int]) -> str:
    return _whole(map(str, numbers))


_DIGITS = "[0-9](?:_?[0-9])*"
_ABOVE_ZERO = rf"\+?(?=[0._]*[1-9])(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?"

INTEGER = _spaced(rf"[-+]?{_DIGITS}(?:\.0+)?")
RATE = _spaced(_ABOVE_ZERO)
MILLISECONDS = _spaced(f"{_ABOVE_ZERO} *{_words([*scalars.MILLISECONDS, chr(0xB5) + 's'])}")
_THOUSANDS = r"\+?0*[1-9](?:(?:_?[0-9]){3,}\.?[0-9]*|\.?[0-9]*[eE]\+?(?:[3-9]|1[0-7]))"
BYTES = _spaced(either([f"{_ABOVE_ZERO} *{_words(scalars.BYTES)}", _THOUSANDS]))
PERCENTILE = _spaced(r"[pP]?\+?0*(?:1\.0*[1-9][0-9]*|(?:[2-9]|[1-9][0-9])(?:\.[0-9]*)?|100(?:\.0*)?) *%?")
DTYPE = _spaced(f"(?:{any_case('torch.')})?{_words(scalars.DTYPES)}")
QUANTIZATION = _spaced(_words(scalars.QUANTIZATIONS))
FLAG = _spaced(_words(scalars.FLAGS))
CODE_PATH = _spaced(either([any_case("bulk"), f"{any_case('cp')}[-_.]{any_case('async')}"]))
CLASS_PATH = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)+"

REFERENCE = r"[^$]*(?:\$\{[A-Za-z0-9_][A-Za-z0-9_.-]*\}[^$]*)+"
"""Text with another key's value in it. What that comes to, only the whole deployment tells."""
LABEL = r"(?!\?\?\?$)(?=\s*\S)(?:\\[\\$]|\$\{[A-Za-z0-9_][A-Za-z0-9_.-]*\}|(?!\$\{|\\[\\$])[^\x00-\x1f\x7f-\x9f])+"


def capability(name: str) -> str:
    major, minor = name.split(".")
    return _spaced(either([rf"{major}(?:\.{minor}){'?' * (minor == '0')}", f"[sS][mM]_?{major}{minor}[aA]?"]))


CAPABILITY = either(map(capability, cards.SMEM_BYTES))
