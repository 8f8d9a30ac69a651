"""Whether an engine gives its model's logits, and how long a token takes on this host."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from random import Random
from typing import Literal

import torch
from torch import Tensor

from adamk.errors import InputError
from adamk.measure.reference import distance, same_bits
from adamk.measure.timing import each_ms
from adamk.measure.workload import KernelStep, random_workload
from adamk.runtime import Engine
from adamk.verify.upstream import Following, Upstream

MAX_RATIO = 1.5
"""The engine may be this many times as far from float32 as transformers is in the same 16-bit type."""

_STEPS = 64
_MAX_TOKENS = 512  # enough for many pages and for rope's slow frequencies; the float32 pass grows with its square

_CPU_STEPS = 5
_GPU_STEPS_LEAST, _GPU_STEPS_MOST, _STEPS_ABOVE_PERCENTILE = 200, 10_000, 3


@dataclass(frozen=True)
class LogitsCheck:
    """Distances are relative L2, from transformers in float32, over all the steps."""

    prompt_tokens: int
    steps: int
    distance: float
    transformers_distance: float
    """Of transformers' own 16-bit result."""
    repeatable: bool

    @property
    def allowed(self) -> float:
        return MAX_RATIO * self.transformers_distance

    @property
    def faults(self) -> list[str]:
        faults = [] if self.repeatable else ["The same tokens gave different logits on a repeat."]
        if not self.transformers_distance < float("inf"):
            faults.append(
                "transformers' own logits are not finite with these weights, so there is nothing to compare with. "
                "If the artifact is fp16, build it with model.dtype=bf16."
            )
        elif not self.distance <= self.allowed:
            faults.append(
                f"The logits are {self.distance:.3g} from float32 transformers. At most {self.allowed:.3g} is allowed: "
                f"{MAX_RATIO} times the {self.transformers_distance:.3g} of transformers' own 16-bit result."
            )
        return faults


@dataclass(frozen=True)
class TokenTime:
    batch: int
    context: int
    steps: int
    median_ms: float
    percentile: float
    percentile_ms: float


@dataclass(frozen=True)
class Goal:
    """One of the SLO's times, beside what was measured at its percentile."""

    key: str
    allowed_ms: float
    measured_ms: float

    @property
    def met(self) -> bool:
        return self.measured_ms <= self.allowed_ms


def check_tokens(engine: Engine) -> tuple[list[int], list[int]]:
    """The seeded prompt of `check_logits`, and the tokens that it forces after it."""
    count = min(engine.artifact.max_context, _MAX_TOKENS)
    if count < 2:
        raise InputError(
            "A context of one token leaves no decode step to check. Build with a larger batch.max_context."
        )
    tokens = Random(0).choices(range(engine.graph.vocabulary), k=count)
    prompt = max(count - _STEPS, 1)
    return tokens[:prompt], tokens[prompt:]


def teacher_forced(engine: Engine, prompt: list[int], forced: list[int]) -> tuple[Tensor, Following | None]:
    """As the engine's `teacher_force`. For a mixture, also the experts that each token went to."""
    logits, choices = engine.runner.force(prompt, forced)
    return logits, Following(torch.cat(choices, dim=1), engine.graph) if choices else None


def check_logits(engine: Engine) -> LogitsCheck:
    """Decodes forced tokens, and compares with the transformers model on the engine's own weights."""
    prompt, forced = check_tokens(engine)
    logits, following = teacher_forced(engine, prompt, forced)
    repeatable = same_bits(logits, engine.teacher_force(prompt, forced))
    model = Upstream.of(engine)
    tokens = prompt + forced
    positions = range(len(prompt), len(tokens))
    rounded, exact = (model.logits_at(tokens, positions, wide, following) for wide in (False, True))
    return LogitsCheck(len(prompt), len(forced), distance(logits, exact), distance(rounded, exact), repeatable)


def time_token(engine: Engine) -> TokenTime:
    """Where an SLO is judged: at the largest batch, with every row at `max_context`. Overwrites the engine's cache."""
    artifact = engine.artifact
    info = artifact.batch_kernels[-1]
    workload = random_workload(engine.graph, engine.runner.cache, info.batch, info.max_context, info.max_context)
    step = KernelStep(engine.runner.kernels[info.batch], workload)
    percentile = artifact.slo.percentile
    steps = steps_for(percentile) if workload.device.type == "cuda" else _CPU_STEPS
    step.logits()
    times = each_ms(step.launch, workload.device, steps)
    step.logits()  # a step that gave up is quick, and must not pass for a fast one
    return TokenTime(info.batch, info.max_context, steps, rank(times, 50), percentile, rank(times, percentile))


def slo_verdict(goals: Sequence[Goal], device: torch.device) -> Literal["no-slo", "not-judged", "meets", "misses"]:
    if not goals:
        return "no-slo"
    if device.type != "cuda":
        return "not-judged"
    return "meets" if all(goal.met for goal in goals) else "misses"


def steps_for(percentile: float) -> int:
    """Enough that a few steps lie above the percentile, so that one stray step does not decide it."""
    wanted = ceil(_STEPS_ABOVE_PERCENTILE * 100 / (100 - percentile)) if percentile < 100 else _GPU_STEPS_MOST
    return min(max(wanted, _GPU_STEPS_LEAST), _GPU_STEPS_MOST)


def rank(times: list[float], percentile: float) -> float:
    """The least of the times that `percentile` percent of them do not exceed."""
    return sorted(times)[max(ceil(len(times) * percentile / 100), 1) - 1]
