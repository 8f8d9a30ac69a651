"""The lines of the end-to-end benchmark, and what the published table asks of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal

from adamk.artifact.artifact import Artifact
from adamk.bench.served.rounds import Shape
from adamk.errors import InputError
from adamk.verify.logits import rank

Measure = Literal[
    "start", "first_token", "per_token", "token_gap", "sampled_per_token", "schema_per_token", "unforced_per_token",
    "throughput", "loaded_token_gap", "request",
]  # fmt: skip
Unit = Literal["s", "ms", "tokens/s"]
PAPER = Shape(64, 12)
CONTEXT = 512
_DECODED_TOKENS = {"cuda": 128, "cpu": 8}
_LONG_PROMPT = 1024
_SINGLE = Shape(448, 128)


@dataclass(frozen=True)
class Must:
    at_most: float | None = None
    """The median, in the figure's unit."""
    over_kernel_us: float | None = None
    tail: float | None = None
    """How far p99 may lie above the median, as a share of it."""
    share_of_kernel: float | None = None
    over_free: float | None = None
    """How far the median may lie above that of free text, as a share of it."""

    def text(self, unit: Unit) -> str:
        parts = (
            self.at_most and f"{self.at_most:g} {unit}",
            self.over_kernel_us and f"kernel + {self.over_kernel_us:g} us",
            self.tail and f"p99 + {self.tail:.0%}",
            self.share_of_kernel and f"{self.share_of_kernel:.0%} of kernel",
            self.over_free and f"free + {self.over_free:.0%}",
        )
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Figure:
    model: str
    measure: Measure
    unit: Unit
    median: float
    p99: float | None
    """None where there are only a few rounds."""
    samples: int
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    streams: int | None = None
    kernel: float | None = None
    """The same figure for the kernel alone, step after step at the requests' mean context."""
    baseline: float | None = None
    """With the steps of the fastest PyTorch baseline in place of the server's."""
    must: Must | None = None
    free: float | None = None
    """For a figure under a schema, the same without one."""

    @property
    def met(self) -> bool | None:
        if (must := self.must) is None:
            return None
        checks = []
        if must.at_most is not None:
            checks.append(self.median <= must.at_most)
        if must.over_kernel_us is not None:
            checks.append(self.kernel is not None and (self.median - self.kernel) * 1e3 <= must.over_kernel_us)
        if must.tail is not None:
            checks.append(self.p99 is not None and self.p99 <= self.median * (1 + must.tail))
        if must.share_of_kernel is not None:
            checks.append(self.kernel is not None and self.median >= self.kernel * must.share_of_kernel)
        if must.over_free is not None:
            checks.append(self.free is not None and self.median <= self.free * (1 + must.over_free))
        return all(checks)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"met": self.met}


def spread(samples: Sequence[float]) -> tuple[float, float, int]:
    """A figure's `median`, `p99` and `samples`."""
    return median(samples), rank(list(samples), 99), len(samples)


@dataclass(frozen=True)
class Case:
    prompts: tuple[int, ...] = ()
    """The lengths to time the first token at."""
    single: Shape | None = None
    many: Shape | None = None
    paper: bool = False
    from_disk: bool = False
    """Random weights are written to a checkpoint first, so that the start includes reading one."""
    musts: Mapping[Measure, Must] = field(default_factory=dict)
    overrides: tuple[str, ...] = ()
    """What builds it, for a row of the table."""


def case_for(artifact: Artifact, device_type: str, context: int | None, streams: int | None) -> Case:
    """Everything that the artifact has room for. Decode has a mean context of `context`, or as near as fits."""
    limit, largest = artifact.max_context, artifact.largest_batch
    if streams and streams > largest:
        raise InputError(
            f"--streams is {streams}, but {artifact.name} decodes at most {largest} at once. "
            f"Use fewer, or build with batch={streams}."
        )
    if limit < PAPER.output_tokens:
        raise InputError(f"A context of {limit} tokens is too short to time. Build with a larger batch.max_context.")
    context, streams = context or CONTEXT, streams or largest
    decoded = min(_DECODED_TOKENS[device_type], limit // 2)
    single = Shape(max(min(context - decoded // 2, limit - decoded), 1), decoded)
    # Short prompts and long answers, as the kernel's rate has no prefill in it. A CPU would take minutes over those.
    prompt = min(PAPER.prompt_tokens, single.prompt_tokens)
    answer = max(min(2 * (context - prompt), limit - prompt), decoded) if device_type == "cuda" else decoded
    return Case(
        prompts=tuple(length for length in (PAPER.prompt_tokens, _LONG_PROMPT) if length < limit),
        single=single,
        many=Shape(prompt, answer, streams) if streams > 1 else None,
        paper=PAPER.prompt_tokens + PAPER.output_tokens <= limit,
    )


_PER_TOKEN = Must(over_kernel_us=60, tail=0.15)
_HELD: tuple[Measure, ...] = ("schema_per_token", "unforced_per_token")

SUITE: Mapping[str, Case] = {
    "llama3.2-1b": Case(
        overrides=("+model=llama3.2-1b",), single=_SINGLE,
        musts={"per_token": _PER_TOKEN, **dict.fromkeys(_HELD, Must(over_free=0.1))},
    ),
    "llama7b": Case(
        overrides=("+model=llama7b",), prompts=(_LONG_PROMPT,), single=_SINGLE, from_disk=True,
        musts={"per_token": _PER_TOKEN, "first_token": Must(at_most=40), "start": Must(at_most=20)},
    ),
    "qwen3-8b": Case(
        overrides=("+model=qwen3-8b", "batch=16"), single=_SINGLE, many=Shape(64, 896, 16),
        musts={**dict.fromkeys(_HELD, Must(over_free=0.03)), "throughput": Must(share_of_kernel=0.92)},
    ),
    "qwen3-1.7b": Case(
        overrides=("+model=qwen3-1.7b",), prompts=(64,), paper=True, musts={"first_token": Must(at_most=6)}
    ),
}  # fmt: skip


def select(names: Sequence[str]) -> dict[str, Case]:
    """In the table's order. No names give every row."""
    if unknown := [name for name in names if name not in SUITE]:
        raise InputError(f"The suite of --serve has no row {unknown[0]!r}. Its rows are {', '.join(SUITE)}.")
    return {name: case for name, case in SUITE.items() if name in names or not names}
