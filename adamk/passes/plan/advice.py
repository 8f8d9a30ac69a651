"""What would pass. A sentence that ends in overrides has been tried: adding them to the command is enough."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

from adamk.artifact.plan import Latency, Memory
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.requested import FORMATS
from adamk.config import gpu_presets
from adamk.errors import DoesNotFitError, InputError
from adamk.graph import Graph
from adamk.graph.cost import step_bytes
from adamk.graph.quantised import HEAD, linears, unquantised, with_formats
from adamk.ir.choices import Pins
from adamk.ir.stages import Stages
from adamk.passes.fuse import fuse
from adamk.passes.plan.estimates import (
    GIB,
    beam_rows,
    has_measured_rows,
    holds_requests,
    latency_of,
    limit_ms,
    memory_of,
)
from adamk.passes.plan.serving import Server
from adamk.passes.search.costs import costs_for, shipped_timings
from adamk.passes.search.searcher import Searcher
from adamk.passes.search.space import Space
from adamk.passes.shard import shardings
from adamk.passes.smem import solve
from adamk.scheduling.prediction.step_costs import KernelTime
from adamk.scheduling.prediction.traffic import context_needed
from adamk.spec import GPU_COUNTS, SloSpec, Target

_NEAR = 0.8
"""The share of a seed's time that a search is hoped to reach at best."""
_LOOSENINGS = 5
SHORTEST_CONTEXT = 128
_COST = "Rounding costs accuracy, which `adamk verify` measures."


@dataclass(frozen=True)
class Trial:
    """For targets without a tuning record."""

    stages: Stages
    slo: SloSpec

    def could_pass(self, target: Target) -> bool:
        """If its kernels ran at the limit."""
        graph = self.stages.graph
        step_ms = limit_ms(graph, target.gpu, target.batch_sizes[-1], target.max_context, target.packable)
        fits = memory_of(graph, target).fits and holds_requests(self.slo, target)
        return fits and not self.server(target, [step_ms, 0]).undisturbed.missed

    def passes(self, target: Target) -> bool:
        """True is certain. False may be wrong for a target that a whole search would only just bring within the SLO."""
        times = self.seed_times(target)
        return times is not None and self._meets(target, times)

    def passes_when_searched(self, target: Target) -> bool:
        """As `passes`, but a near miss gets the whole search."""
        times = self.seed_times(target)
        if times is None or not self._meets(target, [time * _NEAR for time in times]):
            return False
        return self._meets(target, times) or self._meets(target, [self._best_ms(it) for it in _judged(target)])

    def seed_times(self, target: Target) -> list[float] | None:
        """For each of the kernels that are judged. None if it cannot pass."""
        if not self.could_pass(target):
            return None
        times = [self._slowest_ms(each) for each in _judged(target)]
        return None if None in times else [time for time in times if time is not None]

    def _best_ms(self, target: Target) -> float:
        searcher = Searcher(solve(self.stages, target), target, costs_for(target.gpu))
        return searcher.ranked(target.batch_sizes[-1], target.max_context)[0].predicted_ms

    def _slowest_ms(self, target: Target) -> float | None:
        """The best of some of the search's seeds. The search scores them all, so its winner is no slower."""
        pins, costs = Pins(target.pin), costs_for(target.gpu)
        for page_bytes, warps in product(pins.values("page_bytes"), pins.values("consumer_warps")):
            narrow = replace(target, pin={**target.pin, "page_bytes": page_bytes, "consumer_warps": warps})
            with suppress(DoesNotFitError, InputError):
                space = Space(solve(self.stages, narrow), narrow, costs, target.batch_sizes[-1], target.max_context)
                if times := [space.simulation(seed).predict_ms(costs) for seed in space.seeds()]:
                    return round(min(times), 6)
        return None

    def server(self, target: Target, times: Sequence[float]) -> Server:
        """`times` are those of the kernels that are judged."""
        calibrated = target.gpu.count == 1 and shipped_timings(target.gpu) is not None and has_measured_rows(target)
        kernel = KernelTime(target.batch_sizes[-1], target.max_context, times[0])
        return Server(self.stages.graph, target, self.slo, [kernel], calibrated, times[-1])

    def _meets(self, target: Target, times: Sequence[float]) -> bool:
        server = self.server(target, times)
        return not server.undisturbed.missed and not server.latency().missed


def _judged(target: Target) -> list[Target]:
    """For the largest batch alone, as a smaller one fits wherever it does. Then for any beam's kernel."""
    return [replace(target, batch_sizes=(rows,)) for rows in (target.batch_sizes[-1], beam_rows(target)) if rows]


def advise(
    trial: Trial, whole: Graph, checkpoint: Checkpoint, server: Server, memory: Memory, latency: Latency
) -> tuple[str, ...]:
    """`whole` is the model's graph, where the trial's may be one rank's."""
    target = server.target
    # A record holds for one card and one workload.
    untuned, drop = replace(target, tuning=None), " search.record=null" * (target.tuning is not None)
    plain = replace(untuned, packable=())
    # What `auto` packs depends on the room, and only ever gains. So whatever passes without copies passes with it.
    untuned = plain if target.packing == "auto" else untuned
    if not holds_requests(trial.slo, target):
        return (_longer_context(trial, untuned, checkpoint, drop),)
    advice = [f"{sentence}{drop}" for sentence in _smaller_workloads(trial, untuned)]
    if untuned.packable and not memory.fits and trial.passes(plain):
        advice.insert(0, f"Packing only the matrices that have room would pass: model.packing=auto{drop}")
    if not memory.fits:
        advice += (f"{sentence}{drop}" for sentence in _smaller_cache(trial, untuned))
    if not advice:
        advice.append("No smaller batch or context was found to pass on this card.")
    advice += more_cards(whole, trial.slo, untuned, memory.fits, drop)
    if cards := _other_cards(trial, untuned):
        advice.append(f"Another card would pass: {' or '.join(f'gpu={name}{drop}' for name in cards)}")
    else:
        advice.append("None of the other GPU presets was found to pass.")
    if memory.fits:
        advice += _looser_slo(server, latency)
    return (*advice, *narrower_weights(whole, trial.slo, checkpoint, untuned, drop))


def _looser_slo(server: Server, latency: Latency) -> Iterator[str]:
    """The times depend on the SLO that a server paces itself by, so this may take a few rounds."""
    needed: dict[str, str] = {}
    for _ in range(_LOOSENINGS):
        needed |= {key: _rounded_up(latency.needed_ms(latency.times[key])) for key in latency.missed}
        goals = server.slo.goals | {key: float(ms) for key, ms in needed.items()}
        tpot_ms, ttft_ms, request_ms = map(goals.get, latency.times)
        slo = replace(server.slo, tpot_ms=tpot_ms, ttft_ms=ttft_ms, request_ms=request_ms)
        if not (latency := replace(server, slo=slo).latency()).missed:
            yield f"A looser SLO would pass: {' '.join(f'slo.{key}={ms}' for key, ms in needed.items())}"
            return


def _longer_context(trial: Trial, target: Target, checkpoint: Checkpoint, ending: str) -> str:
    slo = trial.slo
    if (least := context_needed(slo)) > checkpoint.max_positions:
        return f"The model has only {checkpoint.max_positions} positions, so the requests must be shorter."
    context = least if slo.trace else min(slo.prompt_tokens + slo.output_tokens, checkpoint.max_positions)
    if (target.cache_tokens or context) >= context and trial.passes_when_searched(replace(target, max_context=context)):
        return f"A longer context would pass: batch.max_context={context}{ending}"
    return f"Plan again with batch.max_context={context}, although that alone was not found to pass."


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


def _smaller_cache(trial: Trial, target: Target) -> Iterator[str]:
    """In whole contexts."""
    held = ceil(target.cache_tokens / target.max_context) if target.cache_tokens else target.batch_sizes[-1]
    searched = trial.slo.prompt_tokens + target.beam_pages * target.page_tokens if target.beam_pages else 1
    counts = range(held - 1, ceil(searched / target.max_context) - 1, -1)

    def with_room_for(count: int) -> Target:
        return replace(target, cache_tokens=count * target.max_context)

    first = bisect_left(counts, True, key=lambda count: trial.could_pass(with_room_for(count)))
    if first < len(counts) and trial.passes(shared := with_room_for(counts[first])):
        yield f"Sequences that share a smaller KV cache would pass: batch.cache_tokens={shared.cache_tokens}"


def _shorter_contexts(context: int, slo: SloSpec) -> list[int]:
    """Descending, four to a doubling. None is too short for a request that the operator has described."""
    lengths = slo.prompt_tokens, slo.output_tokens
    described = (
        slo.ttft_ms or slo.request_ms or slo.requests_per_s or lengths != (SloSpec.prompt_tokens, SloSpec.output_tokens)
    )
    least = context_needed(slo) if slo.trace else sum(lengths) if described else SHORTEST_CONTEXT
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


def narrower_weights(whole: Graph, slo: SloSpec, checkpoint: Checkpoint, target: Target, ending: str) -> list[str]:
    """One sentence, or none where nothing is left to narrow. `ending` follows any overrides."""
    options = [
        (subject, overrides, sharding.graph)
        for subject, overrides, graph in _options(whole, checkpoint)
        if (sharding := shardings(graph).get(target.gpu.count))
    ]
    for subject, overrides, graph in options:
        if Trial(fuse(graph), slo).passes_when_searched(target):
            if not overrides:
                return [f"{subject} would pass."]
            return [f"{_COST} {subject} would pass: {overrides}{ending}"]
    if not options:
        return []
    subject, _, graph = min(options, key=lambda option: step_bytes(option[2], 1, 0))
    memory, latency = memory_of(graph, target), latency_of(graph, target, slo, [KernelTime(1, 1, 0)], False)
    obstacles = ["memory"] * (not memory.fits) + [f"slo.{key}" for key in latency.ruled_out]
    outcome = f"{' and '.join(obstacles)} would still rule it out" if obstacles else "that was not found to pass"
    each = " on each card" * (target.gpu.count > 1)
    return [
        f"{subject} would need {memory.needed_bytes / GIB:.1f} GiB{each} and have a limit of "
        f"{latency.tpot.limit_ms:.3g} ms a token, but {outcome}."
    ]


def _options(graph: Graph, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Graph]]:
    """What to call each, the overrides that give it, and its graph. The least loss comes first."""
    formats = {name: form for name, weight, layer in linears(graph) if (form := weight.format_in(layer or 0))}
    layers = [name for name, _, layer in linears(graph) if layer is not None]
    narrow = with_formats(unquantised(graph), formats | dict.fromkeys(layers, FORMATS["w4a16"]))
    stored = checkpoint.scheme and formats  # Such weights are not quantised a second time.
    head, small_head = "model.head_quantization=w8a16", {HEAD: FORMATS["w8a16"]}
    if not stored and step_bytes(narrow, 1, 0) < step_bytes(graph, 1, 0):
        drop = " model.quantization_rules=null" * bool(checkpoint.asked.quantization_rules)
        overrides = f"model.quantization=w4a16{drop}"
        yield "4-bit weights", overrides, narrow
        if HEAD not in formats:
            yield "4-bit weights with an 8-bit head", f"{overrides} {head}", with_formats(narrow, small_head)
    elif HEAD not in formats:
        yield "An 8-bit head", head, with_formats(graph, small_head)
    if stored and not any(form.bits == 4 for form in formats.values()):
        yield "A checkpoint with 4-bit weights", "", narrow


def more_cards(whole: Graph, slo: SloSpec, target: Target, fits: bool, ending: str) -> list[str]:
    """`fits` is whether it does on the cards that it has. `ending` follows any overrides."""
    graphs = {count: it.graph for count, it in shardings(whole).items() if count > target.gpu.count}
    targets = {count: replace(target, gpu=replace(target.gpu, count=count)) for count in graphs}
    holding = [count for count, graph in graphs.items() if memory_of(graph, targets[count]).fits]
    passing = next((count for count in holding if _passes(graphs[count], slo, targets[count])), None)
    sentences = []
    if not fits and holding and holding[0] != passing:
        sentences.append(f"It needs {holding[0]} of these cards to fit, but was not found to pass on them.")
    elif not fits and not holding:
        most = max(graphs, default=target.gpu.count)
        bound = "that adamk uses" if most == GPU_COUNTS[-1] else "that this model can be divided among"
        cards = "1 card" if most == 1 else f"{most} of these cards"
        sentences.append(f"It does not fit on {cards}, the most {bound}.")
    if passing:
        verb = "It needs" if not fits and passing == holding[0] else "It would pass on"
        sentences.append(f"{verb} {passing} of these cards: gpu.count={passing}{ending}")
    return sentences


def _passes(graph: Graph, slo: SloSpec, target: Target) -> bool:
    with suppress(InputError):
        return Trial(fuse(graph), slo).passes_when_searched(target)
    return False
