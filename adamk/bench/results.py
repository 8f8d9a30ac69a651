"""A benchmark's lines. What goes wrong is raised after its figures, so that it costs none of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from traceback import format_exc
from typing import Any

from adamk.errors import AdamkError, CheckError, UnavailableError
from adamk.measure.reference import MAX_ERROR
from adamk.measure.timing import BaselineTime
from adamk.spec import CodePath

SINGLE_ROW_LEAD = 1.1
"""At batch 1, a row of the published table must be this many times as fast as its baseline, unless it has a `lead`."""


@dataclass(frozen=True)
class Row:
    model: str
    format: str
    """The 16-bit type, or the packed formats, that of most weights first."""
    batch: int
    context: int
    code_path: CodePath
    smem_bytes: int
    step_ms: float
    limit_ms: float
    """The step's bytes over the read rate of the same run."""
    error: float
    repeatable: bool
    """Whether the steps before and after the timed ones gave the same bits."""
    baselines: tuple[BaselineTime, ...] = ()
    baseline_failures: tuple[str, ...] = ()
    must: float | None = None
    """The share of the limit that the published table asks for."""
    aim: float | None = None
    lead: float | None = None
    """How many times as fast as its baseline the table asks it to be."""
    predicted_ms: float | None = None
    """The cost model's, for this batch and context."""
    name: str | None = None
    """In the suite or in an ablation."""

    @property
    def share(self) -> float:
        return self.limit_ms / self.step_ms

    @property
    def baseline(self) -> BaselineTime | None:
        """The fastest."""
        return min(self.baselines, key=lambda baseline: baseline.step_ms, default=None)

    @property
    def faults(self) -> list[str]:
        """Why the row does not count. A baseline that computes something else spoils it too."""
        faults = logit_faults(self.baselines, step=self.error)
        if not self.repeatable:
            faults.append("the same input gave different logits")
        return [f"{self.name or self.model}, batch {self.batch}, {self.code_path}: {fault}." for fault in faults]

    @property
    def met(self) -> bool | None:
        """Whether the row counts, reaches its `must` and is ahead of every baseline that was asked for."""
        if self.must is None:
            return None
        speed_up = self.baseline.step_ms / self.step_ms if self.baseline else float("inf")
        ahead = speed_up > 1 and speed_up >= (self.lead or (SINGLE_ROW_LEAD if self.batch == 1 else 1))
        return not self.faults and not self.baseline_failures and self.share >= self.must and ahead

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "error": json_number(self.error),
            "baselines": [asdict(each) | {"error": json_number(each.error)} for each in self.baselines],
            "baseline_ms": self.baseline.step_ms if self.baseline else None,
            "share_of_limit": self.share,
            "met": self.met,
        }


def logit_faults(baselines: Sequence[BaselineTime], step: float = 0) -> list[str]:
    errors = [("the step", step), *((f"the {each.name} baseline", each.error) for each in baselines)]
    return [
        f"the logits of {who} are {error:.3g} from float32, and a row counts only below {MAX_ERROR}"
        for who, error in errors
        if not error < MAX_ERROR
    ]


def json_number(number: float) -> float | None:
    """JSON has no NaN or infinity."""
    return number if abs(number) < float("inf") else None


class Failures:
    """Reports each row's error at once, and keeps the first for the end."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._first: Exception | None = None

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except Exception as error:
            known = "\n".join((str(error), *getattr(error, "__notes__", ())))
            self._note(f"{name} failed: {known if isinstance(error, AdamkError) else format_exc()}")
            # Its traceback would keep the row's weights on the card.
            error.__context__ = error.__cause__ = error.__traceback__ = None
            self._first = self._first or error

    def raise_first(self) -> None:
        if self._first:
            raise self._first


def raise_findings(faults: Sequence[str], baseline_failures: Sequence[str]) -> None:
    if faults:
        raise CheckError("\n".join(faults))
    if baseline_failures:
        raise UnavailableError("\n".join([*baseline_failures, "--no-baseline skips PyTorch."]))
