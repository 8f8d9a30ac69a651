"""Turns text into the values that it spells. Each function raises ValueError with the form that it expects."""

import math
import re
import unicodedata
from decimal import Decimal

from adamk.config.cards import SMEM_BYTES
from adamk.spec import GPU_COUNTS

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
MILLISECONDS = {"": "1", "ms": "1", "s": "1000", "sec": "1000", "us": "0.001", "\u03bcs": "0.001"}
FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
DTYPES = {"fp16": "fp16", "float16": "fp16", "half": "fp16", "bf16": "bf16", "bfloat16": "bf16", "auto": None}
QUANTIZATIONS = ("w4a16", "w8a16", "fp8", "none")
BYTES = {"b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
LEAST_BARE_BYTES = 1000


def _folded(value: object) -> str:
    """Without letter case, full-width digits or spaces at the ends."""
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def milliseconds(value: object) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(\D*)", _folded(value).replace("_", ""))
    if not match or match[2] not in MILLISECONDS:
        raise ValueError("expected a time such as 25, 25ms or 0.025s")
    # Decimal, so that 0.0333s and 33.3ms are the same float and give the same digest.
    return float(Decimal(match[1]) * Decimal(MILLISECONDS[match[2]]))


def percentile(value: object) -> float:
    match = re.fullmatch(rf"p?({_NUMBER})\s*%?", _folded(value))
    if not match or not 1 < float(match[1]) <= 100:
        raise ValueError("expected a percentile above 1 and up to 100, such as 99 or 99.9")
    return float(match[1])


def sizes(value: object) -> object:
    """`8` and `1,2,4` are lists too."""
    return value.split(",") if isinstance(value, str) else value


def byte_size(value: object) -> int:
    """`memory_bytes: 48` means gigabytes to whoever wrote it, and must not pass for 48 bytes."""
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", _folded(value).replace("_", ""))
    if not match or (match[2] and match[2] not in BYTES):
        raise ValueError("expected a size such as 101376 or 99KiB")
    if not match[2] and 0 < Decimal(match[1]) < LEAST_BARE_BYTES:
        raise ValueError("that is a number of bytes; add a unit, as in 99KiB or 45GiB")
    return int(Decimal(match[1]) * BYTES.get(match[2], 1))


def dtype(value: object) -> str | None:
    name = _folded(value).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError("expected fp16 or bf16; leave it out for the checkpoint's own (float32 runs in bf16)")
    return DTYPES[name]


def quantization(value: object) -> str:
    if (name := _folded(value)) not in QUANTIZATIONS:
        raise ValueError("expected w4a16, w8a16, fp8 or none. A quantised checkpoint's own format needs no key")
    return name


def quantization_or_none(value: object) -> str | None:
    return None if quantization(value) == "none" else quantization(value)


def flag(value: object) -> bool:
    word = _folded(value)
    if word not in FLAGS:
        raise ValueError("expected true or false")
    return FLAGS[word]


def code_path(value: object) -> str:
    name = re.sub(r"[-_]", ".", _folded(value))
    if name not in ("bulk", "cp.async"):
        raise ValueError("expected bulk or cp.async")
    return name


def compute_capability(value: object) -> str:
    """`8.9`, `sm_89`, and `9` for 9.0."""
    match = re.fullmatch(r"sm_?(\d{1,2})(\d)a?|(\d{1,2})(?:\.(\d))?", _folded(value))
    name = f"{int(match[1] or match[3])}.{match[2] or match[4] or 0}" if match else ""
    if match and float(name) < 8:
        raise ValueError("cards before Ampere (8.0) have no asynchronous copies and are not supported")
    if name not in SMEM_BYTES:
        raise ValueError(f"expected one of {', '.join(SMEM_BYTES)}")
    return name


def label(value: str) -> str:
    if not value.strip():
        raise ValueError("expected some text; leave the key out for its default")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in value):
        raise ValueError("expected one line of UTF-8 text, without control characters")
    return value


def power_of_two(value: int) -> int:
    if value < 16 or value & (value - 1):
        raise ValueError("expected a power of two, 16 or more")
    return value


def gpu_count(value: int) -> int:
    if value not in GPU_COUNTS:
        raise ValueError("expected 1, 2, 4 or 8")
    return value


def class_path(value: str) -> str:
    if "." not in value or not all(part.isidentifier() for part in value.split(".")):
        raise ValueError("expected the import path of a class, such as my_package.passes.MyPass")
    return value


def untyped(text: str) -> bool | int | float | str:
    """Unquoted text where no schema gives a type. What YAML 1.1 and 1.2 read differently is refused."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in ("yes", "no", "on", "off"):
        raise ValueError("write true or false, or put the text in quotes")
    if re.fullmatch(r"[-+]?0\d+", text):
        raise ValueError("write the number without leading zeros, or put the text in quotes")
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    if not re.fullmatch(_NUMBER, text):
        return text
    if not math.isfinite(float(text)):
        raise ValueError("the number is too large; if it is text, put it in quotes")
    return float(text)
