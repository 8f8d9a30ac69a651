"""What would pass. A sentence that ends in overrides has been tried: adding them to the command is enough."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from adamk.artifact.graph import Graph
from adamk.artifact.plan import Latency, Memory
from adamk.checkpoint import Checkpoint
from adamk.config import gpu_presets
from adamk.passes.plan.narrower import narrower_weights
from adamk.passes.plan.trial import Trial
from adamk.passes.plan.wider import more_cards
from adamk.spec import SloSpec, Target

SHORTEST_CONTEXT = 128


def advise(
    trial: Trial, whole: Graph, checkpoint: Checkpoint, target: Target, memory: Memory, latency: Latency
) -> tuple[str, ...]:
    """`whole` is the model's graph, where the trial's may be one rank's."""
    # A record holds for one card and one workload.
    untuned, drop = replace(target, tuning=None), " search.record=null" * (target.tuning is not None)
    advice = [f"{sentence}{drop}" for sentence in _smaller_workloads(trial, untuned)]
    if not advice:
        advice.append("No smaller batch or context was found to pass on this card.")
    advice += more_cards(whole, trial.slo, untuned, memory.fits, drop)
    if cards := _other_cards(trial, untuned):
        advice.append(f"Another card would pass: {' or '.join(f'gpu={name}{drop}' for name in cards)}")
    else:
        advice.append("None of the other GPU presets was found to pass.")
    if memory.fits:
        needed = (f"slo.{key}={_rounded_up(latency.needed_ms(latency.times[key]))}" for key in latency.missed)
        advice.append(f"A looser SLO would pass: {' '.join(needed)}")
    return (*advice, *narrower_weights(whole, trial.slo, checkpoint, untuned, drop))


def _smaller_workloads(trial: Trial, target: Target) -> Iterator[str]:
    sizes = target.batch_sizes
    batches = [(*(size for size in sizes if size < top), top) for top in range(sizes[-1] - 1, 0, -1)]
    contexts = _shorter_contexts(target.max_context, trial.slo)
    fewer = _first_to_pass(trial, [replace(target, batch_sizes=batch) for batch in batches])
    shorter = _first_to_pass(trial, [replace(target, max_context=context) for context in contexts])
    if fewer:
        yield f"A smaller batch would pass: batch.sizes=[{','.join(map(str, fewer.batch_sizes))}]"
    if shorter:
        yield f"A shorter context would pass: batch.max_context={shorter.max_context}"
    if batches and not fewer and not shorter:
        singles = [replace(target, batch_sizes=(1,), max_context=context) for context in contexts]
        if both := _first_to_pass(trial, singles):
            yield f"One row with a shorter context would pass: batch.sizes=[1] batch.max_context={both.max_context}"


def _shorter_contexts(context: int, slo: SloSpec) -> list[int]:
    """Descending, four to a doubling. None is too short for a request that the operator has described."""
    lengths = slo.prompt_tokens, slo.output_tokens
    described = slo.ttft_ms or slo.request_ms or lengths != (SloSpec.prompt_tokens, SloSpec.output_tokens)
    least = sum(lengths) if described else SHORTEST_CONTEXT
    rounds = {quarters << shift for shift in range(5, context.bit_length()) for quarters in range(4, 8)}
    return sorted((length for length in {least, *rounds} if least <= length < context), reverse=True)


def _first_to_pass(trial: Trial, targets: Sequence[Target]) -> Target | None:
    """`targets` get ever easier. Bisection ends only on one that passed, even where that order is not strict."""
    hopeful = [target for target in targets if trial.could_pass(target)]
    index = bisect_left(hopeful, True, key=trial.passes)
    return hopeful[index] if index < len(hopeful) else None


def _other_cards(trial: Trial, target: Target) -> list[str]:
    """From the least bandwidth up, and as many of them as the target has."""
    presets = (replace(gpu, count=target.gpu.count) for gpu in gpu_presets().values())
    cards = sorted(presets, key=lambda gpu: gpu.bandwidth_gb_s)
    return [gpu.name for gpu in cards if gpu.name != target.gpu.name and trial.passes(replace(target, gpu=gpu))]


def _rounded_up(milliseconds: float) -> str:
    digits = 0 if milliseconds >= 100 else 1 if milliseconds >= 10 else 2 if milliseconds >= 1 else 3
    return f"{ceil(milliseconds * 10**digits + 1e-6) / 10**digits:.{digits}f}"
