"""Figures and a plan's parts in words, the same in the terminal and on the page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from adamk.artifact.plan import Candidate, Capacity, Latency, Plan, Variant
from adamk.spec import SloSpec, TunedVariant, Tuning

if TYPE_CHECKING:
    from adamk.compiler.compare import Offer

VERDICTS = {
    "no-slo": "fits; no SLO is set",
    "meets": "fits, and is predicted to meet the SLO",
    "misses": "predicted to miss the SLO",
    "impossible": "impossible",
}
TIMES = {"tpot_ms": "a token", "ttft_ms": "first token", "request_ms": "a request"}
PREFILL_NOTES = {
    "assumed": "Prefill's figures are assumed.",
    "fitted": "Prefill's figures are fitted to passes on an H100.",
    "measured": "Prefill's figures are measured.",
}
OFFER_COLUMNS = ("cost", "cards", "replicas", "requests/s each", "first token", "a token")
OFFERS_NOTE = (
    "These are rough predictions, with the margin; `adamk plan` gives closer ones. Quantised weights cost accuracy."
)
_MOST_STAGE_CHANGES = 2


def size(count: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count:.0f} B"


def milliseconds(value: float) -> str:
    return f"{value:,.2f} ms" if value >= 1 else f"{value:.3f} ms"


def microseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e3:,.{1 if abs(nanoseconds) >= 1e4 else 2}f} µs"


def count(number: int) -> str:
    for unit, scale in (("billion", 1e9), ("million", 1e6)):
        if number >= scale:
            return f"{number / scale:.2f} {unit}"
    return f"{number:,}"


def conditions(latency: Latency, key: str) -> str:
    """What one of `TIMES` is for."""
    beams = f", width {latency.beam_width}" if latency.beam_width else ""
    return {
        "tpot_ms": f"batch {latency.batch}, context {latency.context}",
        "ttft_ms": f"a prompt of {latency.prompt_tokens}",
        "request_ms": f"{latency.prompt_tokens} in, {latency.output_tokens} out{beams}",
    }[key]


def replicas(capacity: Capacity) -> str:
    return f"{capacity.replicas:,}, each good for {capacity.requests_per_s:g} requests a second"


def workload(slo: SloSpec) -> str:
    requests = "a trace's requests" if slo.trace else f"{slo.prompt_tokens} tokens in and {slo.output_tokens} out"
    load = f"{slo.requests_per_s:g} a second" if slo.requests_per_s else "in a full batch"
    goals = (f"{TIMES[key]} within {ms:g} ms" for key, ms in slo.goals.items())
    return ", ".join((requests, load, *goals)) + f" at p{slo.percentile:g}" * bool(slo.goals)


def offer(it: "Offer") -> tuple[str, ...]:
    """Under `OFFER_COLUMNS`."""
    cost, option = "no price" if it.cost is None else f"{it.cost:,.2f}", it.option
    times = milliseconds(option.ttft_ms), milliseconds(option.tpot_ms)
    return cost, f"{it.cards:,}", f"{option.replicas:,}", f"{option.requests_per_s:g}", *times


def contexts(plan: Plan, variant: Variant) -> str:
    """The range of lengths that a variant serves."""
    below = (other.context for other in plan.variants if other.batch == variant.batch)
    return f"{max((context for context in below if context < variant.context), default=0) + 1}-{variant.context}"


def smem_peaks(variant: Variant) -> list[tuple[str, int]]:
    """With K-splitting and reuse: neither, either and both."""
    peaks = variant.smem_peaks
    return [
        ("neither", peaks.without_either),
        ("reuse only", peaks.without_k_split),
        ("K-split only", peaks.without_reuse),
        ("both, as built", peaks.with_both),
    ]


def smem_saving(variant: Variant) -> float:
    return 1 - variant.smem_peaks.with_both / max(variant.smem_peaks.without_either, 1)


def short(phase: str) -> str:
    """`mlp.gate_proj+up_proj` as `gate+up_proj`."""
    *others, last = phase.rpartition(".")[2].split("+")
    suffix = "".join(last.rpartition("_")[1:]) if "_" in last else ""
    return "+".join((*(other.removesuffix(suffix) for other in others), last))


def kernel_choices(choices: Mapping[str, int]) -> dict[str, int]:
    """Those for the whole kernel. The others are named `stage.choice`."""
    return {name: value for name, value in choices.items() if "." not in name}


def stage_choices(choices: Mapping[str, int]) -> tuple[list[str], dict[str, dict[str, int]]]:
    """The names of the choices that stages have, and each stage's values."""
    stages: dict[str, dict[str, int]] = {}
    for key, value in choices.items():
        stage, _, name = key.rpartition(".")
        if stage:
            stages.setdefault(stage, {})[name] = value
    return list(dict.fromkeys(name for row in stages.values() for name in row)), stages


def tuned(variant: Variant, record: Tuning | None) -> TunedVariant | None:
    found = (one for one in (record.variants if record else ()) if one.batch == variant.batch)
    return next((one for one in found if one.context == variant.context), None)


def why_chosen(variant: Variant, record: Tuning | None) -> str:
    predicted = f"{milliseconds(variant.predicted_ms)} predicted"
    if measured := tuned(variant, record):
        return f"the fastest that `adamk tune` found: {milliseconds(measured.measured_ms)} measured, {predicted}"
    return f"the fastest of {variant.candidates_scored:,} that the search scored: {predicted}"


def differences(loser: Candidate, winner: Variant) -> list[str]:
    changes = {name: value for name, value in loser.choices.items() if winner.choices.get(name) != value}
    shown = kernel_choices(changes)
    if len(changes) - len(shown) <= _MOST_STAGE_CHANGES:
        return [f"{name}={value}" for name, value in changes.items()]
    stages = list(stage_choices(changes)[1])
    tiles = f"other tiles in {stages[0] if len(stages) == 1 else f'{len(stages)} stages'}"
    return [*(f"{name}={value}" for name, value in shown.items()), tiles]


def behind(loser: Candidate, winner: Variant) -> str:
    gap_us = 1000 * (loser.predicted_ms - winner.predicted_ms)
    return f"{gap_us:+,.2f} us" if round(gap_us, 2) else "a tie"
