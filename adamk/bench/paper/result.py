"""One line of the experiment's table."""

from dataclasses import asdict, dataclass
from typing import Any

from adamk.bench.paper.load import OUTPUT_TOKENS, PROMPT_TOKENS
from adamk.bench.row import MAX_ERROR, json_number


@dataclass(frozen=True)
class Rival:
    format: str
    """As in a step's row. It is `bf16` or `fp16` for the model before it was quantised."""
    request_ms: float
    error: float


@dataclass(frozen=True)
class Result:
    """Times are from the start of a batch of requests until the last of them has its first token, or all its tokens."""

    model: str
    format: str
    batch: int
    first_token_ms: float
    request_ms: float
    error: float
    """Of the last step's logits from float32, by relative L2."""
    baselines: tuple[Rival, ...] = ()
    baseline_failures: tuple[str, ...] = ()

    @property
    def tokens_per_s(self) -> float:
        return self.batch * OUTPUT_TOKENS / self.request_ms * 1e3

    @property
    def faults(self) -> list[str]:
        errors = [("adamk", self.error), *((f"PyTorch in {each.format}", each.error) for each in self.baselines)]
        return [
            f"{self.model}, batch {self.batch}: the logits of {who} are {error:.3g} from float32, and a row counts "
            f"only below {MAX_ERROR}."
            for who, error in errors
            if not error < MAX_ERROR
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "prompt_tokens": PROMPT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "tokens_per_s": self.tokens_per_s,
            "error": json_number(self.error),
            "baselines": [asdict(each) | {"error": json_number(each.error)} for each in self.baselines],
        }
