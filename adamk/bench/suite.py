"""The published table with what each row must reach on an H100, and the ablations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from adamk.errors import InputError
from adamk.spec import Deployment, SearchSpec

_L20_PATH = ("gpu.code_path=cp.async", "gpu.smem_bytes=101376")
_W4A16 = "model.quantization=w4a16"
_UNPACKED = "model.packing=none"
_QWEN3_8B = ("+model=qwen3-8b", _UNPACKED)
_LOOKUP = "speculation.draft=lookup"
ARMS: Mapping[str, Mapping[str, int]] = {
    "searched": {},
    "fixed default": {
        "page_bytes": 16384,
        "in_flight": 3,
        "loader_warps": 1,
        "prefetch_pages": 0,
        "tile_rows": 8,
        "attention_splits": 4,
        "attention_heads": 1,
    },
    "no run-ahead": {"run_ahead": 0},
    "no page reuse": {"page_reuse": 0},
    "no fine hand-overs": {"counted": 1},
    "no direct gathers": {"direct": 0},
}
"""The pins of each."""


@dataclass(frozen=True)
class Case:
    """An artifact to build for the card at hand, and the context to measure it at."""

    name: str
    overrides: tuple[str, ...]
    context: int
    must: float | None = None
    """The least share of the limit; None for an arm of an ablation. Every row must also be ahead of its baseline."""
    aim: float | None = None
    lead: float | None = None
    """As in `Row`."""
    least_memory_gb: int = 0
    """A card with less skips the row. Holding the model is not enough: the reference and the baseline need room too."""
    only_trees: bool = False


_LLAMA_LIKE = (
    Case("llama7b", ("+model=llama7b",), 512, 0.94, 0.97),
    Case("llama3.2-1b", ("+model=llama3.2-1b",), 512, 1.08, 1.18),
    Case("qwen3-1.7b", ("+model=qwen3-1.7b",), 512, 1.07, 1.18),
    Case("qwen3-0.6b", ("+model=qwen3-0.6b",), 512, 0.73, 0.85),
    Case("llama3-8b-long", ("+model=llama3-8b",), 8192, 0.92, 0.96),
    Case("qwen3-8b", ("+model=qwen3-8b",), 512, 1.20, 1.27),
    Case("qwen3-8b-batch8", ("+model=qwen3-8b", "batch=8"), 512, 1.12, 1.22),
    Case("qwen3-8b-batch16", ("+model=qwen3-8b", "batch=16"), 512, 0.82, 0.90),
    Case("qwen3-1.7b-batch8", ("+model=qwen3-1.7b", "batch=8"), 512, 0.72, 0.85),
    Case("llama7b-l20", ("+model=llama7b", *_L20_PATH), 512, 0.85),
    Case("llama7b-l20-batch8", ("+model=llama7b", "batch=8", *_L20_PATH), 512, 0.78, 0.88),
    Case("llama7b-w4a16", ("+model=llama7b", _W4A16), 512, 0.78, 0.90, lead=1.5),
    Case("llama70b-w4a16", ("+model=llama70b", _W4A16), 512, 0.85, 0.93, lead=1),
    Case("qwen3-1.7b-w4a16", ("+model=qwen3-1.7b", _W4A16), 512, 0.75, 0.85, lead=1.5),
    Case("qwen2.5-1.5b-w4a16", ("+model=qwen2.5-1.5b", _W4A16), 512, 0.56, 0.75, lead=1.5),
    Case("qwen3-1.7b-w4a16-batch16", ("+model=qwen3-1.7b", _W4A16, "batch=16"), 512, 0.50, 0.70),
)
SUITE = (
    *_LLAMA_LIKE,
    Case("falcon7b", ("+model=falcon7b",), 512, 0.90, 0.96, lead=1),
    Case("falcon40b", ("+model=falcon40b",), 512, 0.88, 0.96, lead=1, least_memory_gb=100),
    Case("gemma2-2b", ("+model=gemma2-2b",), 512, 0.85, 0.93, lead=1),
    Case("qwen3-30b-a3b", ("+model=qwen3-30b-a3b",), 512, 0.60, 0.80, lead=1),
    Case("gemma4-26b-a4b", ("+model=gemma4-26b-a4b",), 512, 0.72, 0.90, lead=1),
    Case("glm4.7-flash", ("+model=glm4.7-flash",), 512, 0.68, 0.85, lead=1),
    Case("gpt-oss-20b", ("+model=gpt-oss-20b",), 512, 0.62, 0.80, lead=1),
    Case("nemotron3-nano", ("+model=nemotron3-nano",), 512, 0.75, 0.95, lead=1),
    Case("qwen3.5-9b", ("+model=qwen3.5-9b",), 512, 1.05, 1.20, lead=1),
    Case("qwen3.5-35b-a3b", ("+model=qwen3.5-35b-a3b",), 512, 0.70, 0.90, lead=1),
    Case("qwen3-8b-unpacked", _QWEN3_8B, 512, 0.94, 0.97),
    Case("qwen3-8b-fp8-cache", (*_QWEN3_8B, "model.cache_quantization=fp8"), 32768, 0.90, 0.96),
    Case("qwen3-8b-tree16", (*_QWEN3_8B, _LOOKUP, "speculation.tokens=15"), 512, 0.90, 0.96, only_trees=True),
    Case("qwen3-8b-tree64", (*_QWEN3_8B, _LOOKUP, "speculation.tokens=63"), 512, 0.75, 0.90, only_trees=True),
    Case("qwen3-8b-batch32", (*_QWEN3_8B, "batch=32"), 512, 0.87, 0.94),
    Case("qwen3-8b-batch64", (*_QWEN3_8B, "batch=64"), 512, 0.80, 0.92),
    Case("qwen3-8b-w4a16-batch16", (*_QWEN3_8B, _W4A16, "batch=16"), 512, 0.78, 0.88),
    Case("qwen3-30b-a3b-batch16", ("+model=qwen3-30b-a3b", _UNPACKED, "batch=16"), 512, 0.85, 0.92),
)


def select(names: Sequence[str], for_plugins: bool = False) -> tuple[Case, ...]:
    """In the table's order. A name may have wildcards, as in `*w4a16*`. No names give every row."""
    cases = _LLAMA_LIKE if for_plugins else SUITE
    known = [case.name for case in cases]
    if unknown := [name for name in names if not any(fnmatchcase(each, name) for each in known)]:
        suite = "The suite of --plugins" if for_plugins else "The suite"
        raise InputError(f"{suite} has no row {unknown[0]!r}. Its rows are {', '.join(known)}.")
    return tuple(case for case in cases if not names or any(fnmatchcase(case.name, name) for name in names))


def arms_of(deployment: Deployment) -> dict[str, Deployment]:
    """The operator's own pins hold in every arm, unless the arm has another value for them."""
    if deployment.search.record:
        raise InputError("--ablation compares searches, and search.record would replace them all. Leave it out.")
    return {
        name: replace(deployment, search=SearchSpec({**deployment.search.pin, **pin})) for name, pin in ARMS.items()
    }
