"""A benchmark's lines. What goes wrong is raised after its figures, so that it costs none of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import isfinite
from traceback import format_exc
from typing import Any, Literal, TypeVar

from adamk.artifact.artifact import Artifact
from adamk.bench.peers.vllm_run import Job
from adamk.errors import AdamkError, CheckError, UnavailableError
from adamk.measure.reference import MAX_ERROR
from adamk.measure.timing import BaselineTime
from adamk.spec import CodePath

T = TypeVar("T")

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
    """The step's bytes in `format` over the read rate of the same run. Lossless packing can beat it."""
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
    tree_rows: int | None = None
    """Where the step is one sequence's tree."""
    peers: Mapping[str, float] = field(default_factory=dict)
    """Other engines' milliseconds for a step of as many rows, by name."""
    peer_failures: tuple[str, ...] = ()
    packing: Literal["lossless", "none"] = "none"

    @property
    def rows(self) -> int:
        return self.tree_rows or self.batch

    @property
    def shape(self) -> str:
        return f"a tree of {self.rows} rows" if self.tree_rows else f"batch {self.batch}"

    def job(self, config: dict[str, Any], mixture: bool) -> Job:
        """For a peer. A tree is set against a batch of as many rows."""
        return Job(config, mixture, self.context, [self.rows])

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
        faults = logit_faults(((each.name, each.error) for each in self.baselines), self.error)
        if not self.repeatable:
            faults.append("the same input gave different logits")
        return [f"{self.name or self.model}, {self.shape}, {self.code_path}: {fault}." for fault in faults]

    @property
    def met(self) -> bool | None:
        """Whether the row counts, reaches its `must` and is ahead of every baseline and peer that was asked for."""
        if self.must is None:
            return None
        speed_up = self.baseline.step_ms / self.step_ms if self.baseline else float("inf")
        ahead = speed_up > 1 and speed_up >= (self.lead or (SINGLE_ROW_LEAD if self.rows == 1 else 1))
        ahead = ahead and all(self.step_ms < peer_ms for peer_ms in self.peers.values())
        return not (self.faults or self.baseline_failures or self.peer_failures) and self.share >= self.must and ahead

    def to_json(self) -> dict[str, Any]:
        fields = as_json(self)
        if not self.peer_failures:
            del fields["peer_failures"]
        return fields | {
            "rows": self.rows,
            "baseline_ms": self.baseline.step_ms if self.baseline else None,
            "share_of_limit": self.share,
            "met": self.met,
        }


def logit_faults(baselines: Iterable[tuple[str, float]], own: float = 0) -> list[str]:
    """From each baseline's name and error, and adamk's `own` error."""
    errors = [("adamk", own), *((f"the {name} baseline", error) for name, error in baselines)]
    return [
        f"the logits of {who} are {error:.3g} from float32, and a row counts only below {MAX_ERROR}"
        for who, error in errors
        if not error < MAX_ERROR
    ]


def json_number(number: float) -> float | None:
    """JSON has no NaN or infinity."""
    return number if isfinite(number) else None


def as_json(result: Any) -> dict[str, Any]:
    """A dataclass's fields, at any depth."""
    return asdict(result, dict_factory=lambda items: {k: json_number(v) if type(v) is float else v for k, v in items})


def measure_each(
    jobs: Sequence[tuple[str, T]],
    built: Sequence[Artifact | Exception],
    measure: Callable[[Artifact, T], None],
    note: Callable[[str], None],
) -> None:
    """Each named job on its artifact. A failure is noted at once, and the first is raised after the last job."""
    first = None
    for (name, job), artifact in zip(jobs, built, strict=True):
        try:
            if isinstance(artifact, Exception):
                raise artifact
            measure(artifact, job)
        except BrokenPipeError:
            raise
        except Exception as error:
            known = "\n".join((str(error), *getattr(error, "__notes__", ())))
            note(f"{name} failed: {known if isinstance(error, AdamkError) else format_exc()}")
            # Its traceback would keep the row's weights on the card.
            error.__context__ = error.__cause__ = error.__traceback__ = None
            first = first or error
    if first:
        raise first


def raise_findings(faults: Sequence[str], baseline_failures: Sequence[str], peer_failures: Sequence[str] = ()) -> None:
    if faults:
        raise CheckError("\n".join(faults))
    advice = ["--no-baseline skips PyTorch."] if baseline_failures else []
    if baseline_failures or peer_failures:
        raise UnavailableError("\n".join([*baseline_failures, *advice, *peer_failures]))
