"""What a deployment needs and how fast it should be. Every figure is a limit or a prediction, never a measurement."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from json import dumps, loads
from math import inf
from typing import Any, Literal

from adamk.artifact.encoding import decode
from adamk.spec import PrefillRates

PrefillBasis = Literal["assumed", "fitted", "measured"]
Verdict = Literal["no-slo", "meets", "misses", "impossible"]
_OPTIONAL = (("memory", "catalogue_bytes"), ("latency", "beam_width"))
"""Written only where they apply, so that they move no other deployment's digest."""


@dataclass(frozen=True)
class ModelSize:
    name: str
    parameters: int
    dtype: str
    formats: Mapping[str, int] = field(default_factory=dict)
    """How many matrices are packed in each format, such as `int4/g128/sym/fp16`."""
    active_parameters: int | None = None
    """In a mixture of experts, all but the experts that a token passes over."""
    packing: Literal["lossless", "none"] = "none"
    """Whether any kernel reads losslessly packed copies. A variant's choices say in which of its stages."""


@dataclass(frozen=True)
class Memory:
    """On each card."""

    weight_bytes: int
    cache_bytes: int
    """KV pages for `batch.cache_tokens`, or else for the largest batch at `max_context` and the widest beam.

    A layer with a window has pages for each row's window and for a pass of prefill, where those are fewer.
    """
    working_bytes: int
    """The CUDA context, the kernel's scratch, what a pass of prefill works in, and beams' logits."""
    needed_bytes: int
    available_bytes: int
    plugin_bytes: int = 0
    """A plugin's second copy of quantised matrices and experts. It is not part of `needed_bytes`."""
    active_bytes: int | None = None
    """In a mixture of experts, those of the resident `weight_bytes` that one token reads."""
    draft_bytes: int = 0
    """A draft model's weights and KV pages. They are part of `needed_bytes`."""
    catalogue_bytes: int = 0
    """The prefix trees of the artifact's catalogues, and a second one while the largest is replaced. Also a part."""
    packed_bytes: int = 0
    """The losslessly packed copies, which lie beside the weights. Also a part."""
    state_bytes: int = field(default=0, metadata={"optional": True})
    """The recurrent state of the largest batch and the widest beam. Also a part."""
    unpacked_bytes: int = field(default=0, metadata={"optional": True})
    """Prefill's 16-bit copies of quantised matrices. They take memory that is spare, and so are not a part."""

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.available_bytes

    @property
    def spare_bytes(self) -> int:
        return self.available_bytes - self.needed_bytes - self.unpacked_bytes


@dataclass(frozen=True)
class Candidate:
    """A schedule that the search scored."""

    choices: Mapping[str, int]
    predicted_ms: float
    lost_on: str
    """A sentence on where it is slower than the winner."""


@dataclass(frozen=True)
class SmemPeaks:
    """Bytes of shared memory for a ring of the same depth.

    Without K-splitting, a frame holds 8 whole rows of the widest matrix and a phase holds its whole input. Without
    reuse, every region of every phase has memory of its own.
    """

    with_both: int
    without_reuse: int
    without_k_split: int
    without_either: int


@dataclass(frozen=True)
class Variant:
    batch: int
    context: int
    """The upper end of the range of lengths that the variant serves."""
    limit_ms: float
    """One card's bytes in a step, packed or not as it reads them, over its datasheet bandwidth."""
    predicted_ms: float
    smem_bytes: int
    smem_peaks: SmemPeaks
    choices: Mapping[str, int]
    candidates_scored: int
    runners_up: tuple[Candidate, ...]
    """The best of the candidates that lost, best first."""
    plain_ms: float | None = None
    """Predicted for the kernel without packed copies, where the artifact has one with a range that ends here too."""


@dataclass(frozen=True)
class Chains:
    """The chain kernel, which takes short prompts and forced tokens, or why there is none."""

    rows: int = 0
    chain_ms: float = 0
    batch_ms: float = 0
    """Both are predicted at `max_context`: for rows that are all one sequence's, and for a sequence in each."""
    reason: str | None = None
    prompt_ms: float = 0
    """Predicted for a prompt that fills it."""

    def ms_for(self, prompt_tokens: int) -> float:
        """Infinite if one step cannot take so many."""
        return self.prompt_ms if prompt_tokens <= self.rows else inf


@dataclass(frozen=True)
class Time:
    limit_ms: float
    predicted_ms: float
    """With no other request's prefill in the way, and no queue."""
    slo_ms: float | None
    served_ms: float | None = None
    """At the SLO's percentile under its traffic, with the margin on every step. It is worked out only for an SLO."""


@dataclass(frozen=True)
class Latency:
    """For the SLO's request. It decodes at the largest batch and `max_context`, or with a rate, by itself."""

    batch: int
    context: int
    prompt_tokens: int
    output_tokens: int
    margin: float
    """The share of a prediction that must be to spare."""
    tpot: Time
    ttft: Time
    request: Time
    beam_width: int | None = None
    """With it, the request is a beam search that runs alone."""
    prefill: PrefillRates = field(default_factory=PrefillRates)
    prefill_basis: PrefillBasis = "assumed"
    """`fitted` is to a few first tokens on this kind of card, and `measured` is by `adamk tune`."""

    @property
    def times(self) -> dict[str, Time]:
        """By the SLO's keys."""
        return {"tpot_ms": self.tpot, "ttft_ms": self.ttft, "request_ms": self.request}

    def needed_ms(self, time: Time) -> float:
        """The least SLO that `time` meets."""
        return max(time.predicted_ms * (1 + self.margin) if time.served_ms is None else time.served_ms, time.limit_ms)

    @property
    def missed(self) -> list[str]:
        return [key for key, time in self.times.items() if time.slo_ms and self.needed_ms(time) > time.slo_ms]

    @property
    def ruled_out(self) -> list[str]:
        """Those of `missed` that no kernel could meet."""
        return [key for key, time in self.times.items() if time.slo_ms and time.limit_ms > time.slo_ms]


@dataclass(frozen=True)
class Capacity:
    """What `slo.requests_per_s` calls for. Every step is taken to be slower by the margin."""

    replicas: int
    requests_per_s: float
    """The most under which one replica holds the SLO."""
    ttft_ms: float
    tpot_ms: float
    request_ms: float
    """These three are at that rate, and at the SLO's percentile."""


@dataclass(frozen=True)
class Plan:
    model: ModelSize
    gpu: str
    memory: Memory
    variants: tuple[Variant, ...]
    """By batch, then context."""
    calibrated: bool
    """Whether the cost model's figures were measured on this card."""
    verdict: Verdict
    reasons: tuple[str, ...]
    """Sentences that explain the verdict."""
    advice: tuple[str, ...]
    """Sentences that say what would pass. Empty when the deployment does."""
    latency: Latency | None = None
    """None only where a pass from another package made the plan without it."""
    gpus: int = 1
    """The cards that share each step."""
    capacity: Capacity | None = None
    """With `slo.requests_per_s`, unless no number of replicas would meet the SLO."""
    plugins_decline: tuple[str, ...] | None = None
    """What the model has that the engine plugins do not serve. None where the plan does not say."""
    plugin_engines: tuple[str, ...] | None = None
    """The engines whose plugins take it. None where all decline, or the plan does not say."""
    engine_bytes: int | None = None
    """What it needs of the card inside an engine, without the packed copies that a plugin can do without."""
    engine_packed_bytes: int | None = None
    """Those copies, or 0 if an engine has no room for them. None if there are none."""
    chains: Chains | None = None
    """None with `batch.chains=never`, and where the kernels for drafts or beams take chains."""

    def summary(self) -> str:
        each = f" on each of {self.gpus} cards" * (self.gpus > 1)
        return f"needs {self.memory.needed_bytes / 2**30:.1f} GiB{each}; verdict: {self.verdict}"

    def files(self) -> Mapping[str, bytes]:
        return {"plan.json": (dumps(self.to_json(), indent=2) + "\n").encode()}

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for part, key in _OPTIONAL:
            if data[part] and not data[part][key]:
                del data[part][key]
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Plan":
        return decode(cls, loads(dumps(data)))  # `to_json` leaves tuples where JSON has lists
