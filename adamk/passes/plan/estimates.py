"""A deployment's memory, its limits and predicted times, and the verdict on them."""

from collections.abc import Collection, Sequence
from math import inf

from adamk.artifact.helpers import TILE_TOKENS
from adamk.artifact.plan import Chains, Latency, Memory, PrefillBasis, Time, Verdict
from adamk.graph import Graph, cost
from adamk.graph.quantised import own_copies
from adamk.ir.layout import MEASURED_ROWS, round_up
from adamk.passes.search.costs import shipped_calibration
from adamk.scheduling.memory.window_size import WindowSize
from adamk.scheduling.memory.workspace import (
    pass_tokens,
    planned_bytes,
    room_bytes,
    unpack_scratch_bytes,
    unpacked_copies,
)
from adamk.scheduling.prediction.prefill_work import PrefillWork
from adamk.scheduling.prediction.step_costs import KernelTime, PrefillCost, StepCost
from adamk.scheduling.prediction.traffic import context_needed, request_of
from adamk.scheduling.rows import CHUNK_TOKENS
from adamk.spec import MOST_ROWS, GpuSpec, PrefillRates, SloSpec, Target

GIB = 2**30
CONTEXT_BYTES = 768 * 2**20
"""An allowance for the CUDA context, cuBLAS, the logits and the kernel's scratch."""
NCCL_BYTES = 512 * 2**20
"""An allowance on each of several cards, for NCCL's kernels and buffers."""
_UNPACKED_SHARE = 0.5
"""Of the spare memory, the most that prefill's 16-bit copies take. Cached prefixes have use for it too."""
MARGINS = {True: 0.10, False: 0.25}
"""By whether the card is calibrated."""
_FITTED_CHIP = "9.0", 132
"""The compute capability and SMs of the card that `PrefillRates` has its defaults from."""
CHOICE_PASSES, CHOICE_MS = 17, 0.16
"""Measured on an H100: how often choosing the next beams moves their logits, and what its small operations take."""


def memory_of(graph: Graph, target: Target) -> Memory:
    """On one card. `graph` is one rank's."""
    batch, context = target.batch_sizes[-1], target.max_context
    held = (1, target.cache_tokens) if target.cache_tokens else (batch, context)
    weights, cache = cost.weight_bytes(graph), cost.cache_bytes(graph, *held, target.page_tokens)
    working = CONTEXT_BYTES + planned_bytes(graph, context)
    working += unpack_scratch_bytes(graph) + NCCL_BYTES * (graph.ranks > 1)
    beam_tokens = 0 if target.cache_tokens else target.beam_pages * target.page_tokens
    if width := target.beam_width:
        cache += beam_tokens * cost.token_bytes(graph)
        working += cost.search_bytes(graph, width + batch)
    if size := WindowSize.planned(graph, target):
        cache -= size.saved_bytes(cache // (cost.token_bytes(graph) * target.page_tokens), batch)
    copy = sum(map(cost.tensor_bytes(graph).__getitem__, own_copies(graph))) if graph.ranks == 1 else 0
    active = cost.active_bytes(graph) if graph.route else None
    draft_tokens = held[0] * round_up(held[1], target.page_tokens) + beam_tokens
    draft = target.draft_bytes[0] + target.draft_bytes[1] * draft_tokens
    others = draft, target.catalogue_bytes, cost.copy_bytes(graph, target.packable)
    state = (batch + (target.beam_width or 1) - 1) * cost.seat_bytes(graph)
    state += sum(cost.journal_bytes(graph, rows) for rows in target.tree_rows)
    needed = weights + cache + working + sum(others) + state
    spare = (target.gpu.memory_bytes - needed - target.reserved_bytes) * (target.packing != "none")
    unpacked = sum(unpacked_copies(graph, _UNPACKED_SHARE * spare).values())
    return Memory(weights, cache, working, needed, target.gpu.memory_bytes, copy, active, *others, state, unpacked)


def prefill_of(graph: Graph, target: Target, rates: PrefillRates) -> PrefillCost:
    """With a server's default chunks."""
    memory, rows, context = memory_of(graph, target), target.batch_sizes[-1], target.max_context
    tokens = pass_tokens(graph, rows, context, room := room_bytes(graph, context, memory.spare_bytes))
    work = PrefillWork(graph, target.gpu, memory.unpacked_bytes, context, tokens, rows, room)
    # A wide pass of beams may be larger than any pass of prompts.
    chunk = max(min(CHUNK_TOKENS, tokens), target.beam_width or 0)
    return PrefillCost(work, rates, chunk, tokens)


def explain_misfit(memory: Memory, target: Target) -> str:
    who = "It" if target.gpu.count == 1 else f"Each of the {target.gpu.count} cards"
    parts = {
        "recurrent state": memory.state_bytes,
        "packed copies": memory.packed_bytes,
        "the draft": memory.draft_bytes,
        "catalogues": memory.catalogue_bytes,
    }
    others = "".join(f"{size / GIB:.1f} for {name}, " for name, size in parts.items() if size)
    return (
        f"{who} needs {memory.needed_bytes / GIB:.1f} GiB ({memory.weight_bytes / GIB:.1f} of weights, "
        f"{memory.cache_bytes / GIB:.1f} of KV cache, {others}{memory.working_bytes / GIB:.1f} to work in) and "
        f"{target.gpu.product} has {memory.available_bytes / GIB:.1f} GiB: "
        f"{(memory.needed_bytes - memory.available_bytes) / GIB:.2f} GiB too much."
    )


def limit_ms(graph: Graph, gpu: GpuSpec, batch: int, context: int, packed: Collection[str] = ()) -> float:
    return round(cost.step_bytes(graph, batch, context, packed=packed) / gpu.bandwidth_gb_s / 1e6, 6)


def prefill_rates(graph: Graph, target: Target) -> tuple[PrefillRates, PrefillBasis]:
    """No rate of a link between cards has been measured."""
    gpu = target.gpu
    if target.tuning and target.tuning.prefill:
        return target.tuning.prefill, "measured"
    plain = graph.ranks == 1
    if shipped := shipped_calibration(gpu).get("prefill"):
        return PrefillRates(**shipped), "measured" if plain else "assumed"
    fitted = plain and (gpu.compute_capability, gpu.sms) == _FITTED_CHIP
    return PrefillRates(), "fitted" if fitted else "assumed"


def latency_of(
    graph: Graph,
    target: Target,
    slo: SloSpec,
    kernels: Sequence[KernelTime],
    calibrated: bool,
    beams_ms: float = 0,
    chains: Chains | None = None,
) -> Latency:
    """One prompt is prefilled alone. It then decodes in a full batch at the longest context, or with a rate, alone.

    With a beam, the request is a search that runs alone instead, and `beams_ms` is for a step of `beam_rows`.
    """
    gpu, (prompt, output), (rates, basis) = (
        target.gpu,
        request_of(slo, target.max_context),
        prefill_rates(graph, target),
    )
    batch, context = (1, prompt + output // 2) if slo.requests_per_s else (target.batch_sizes[-1], target.max_context)
    prefill = prefill_of(graph, target, rates)
    step = limit_ms(graph, gpu, batch, context, target.packable), StepCost(graph, gpu, kernels).ms(batch, context)
    first = prefill.work.limit_ms(prompt), prefill.first_token_ms(prompt)
    if chains and (chain_ms := chains.ms_for(prompt)) < inf:
        first = (
            min(first[0], limit_ms(graph, gpu, 1, prompt, target.packable)),
            prefill.first_token_ms(prompt, chain_ms),
        )
    each = _search_step_ms(graph, target, slo, prefill, beams_ms) if target.beam_width else step
    whole = (first_ms + (output - 1) * each_ms for first_ms, each_ms in zip(first, each, strict=True))
    tpot, ttft, request = (
        Time(round(limit, 6), round(predicted, 6), goal)
        for (limit, predicted), goal in ((step, slo.tpot_ms), (first, slo.ttft_ms), (whole, slo.request_ms))
    )
    times = MARGINS[calibrated], tpot, ttft, request
    return Latency(batch, context, prompt, output, *times, target.beam_width, rates, basis)


def beam_rows(target: Target) -> int:
    """Of the kernel that scores the widest beam, in several launches if need be. 0 without a beam."""
    return min(target.beam_width or 0, MOST_ROWS)


def search_context(target: Target, slo: SloSpec) -> int:
    return min(sum(request_of(slo, target.max_context)) - 1, target.max_context)


def _search_step_ms(
    graph: Graph, target: Target, slo: SloSpec, prefill: PrefillCost, beams_ms: float
) -> tuple[float, float]:
    """The limit, which reads the prompt's cache once, and the prediction by the quickest route."""
    gpu, width, context = target.gpu, target.beam_width or 0, search_context(target, slo)
    wide_limit, wide_ms = prefill.work.limit_ms(width), prefill.prompt_ms(0, width)
    if target.packable:  # The kernel then reads fewer bytes than prefill does.
        wide_limit = cost.prefill_flops(graph, width) / gpu.tensor_tflops / 1e9
    limit = max(limit_ms(graph, gpu, 1, min(slo.prompt_tokens, context), target.packable), wide_limit)
    scoring = -(-width // MOST_ROWS) * beams_ms
    bytes_a_ms = gpu.bandwidth_gb_s * 1e6 * prefill.rates.stream_share
    if width > MOST_ROWS and not graph.recurrences:
        # A bundle reads the prompt's whole pages once. A beam reads its own tokens, and on average half a page.
        own = min(context - min(slo.prompt_tokens, context) + target.page_tokens // 2, context)
        read = -(-width // TILE_TOKENS) * (context - own) + width * own
        scoring = min(scoring, wide_ms + read * cost.token_bytes(graph) / bytes_a_ms)
    # On average half of a page is copied, which reads and writes it twice.
    moved = CHOICE_PASSES * cost.logit_bytes(graph, width) + 2 * width * target.page_tokens * cost.token_bytes(graph)
    moved += 2 * width * cost.recurrent_bytes(graph)  # Likewise each beam's recurrent state.
    host_ms = prefill.rates.request_us / 1e3  # To queue a step takes it about as long as a request does.
    return limit, max(scoring + moved / bytes_a_ms + CHOICE_MS, host_ms, limit)


def holds_requests(slo: SloSpec, target: Target) -> bool:
    """Whether the context holds the requests that the SLO is for."""
    return not (slo.goals or slo.requests_per_s) or context_needed(slo) <= target.max_context


def verdict_of(memory: Memory, latency: Latency, held: bool) -> Verdict:
    if not memory.fits or latency.ruled_out or not held:
        return "impossible"
    if latency.missed:
        return "misses"
    return "meets" if any(time.slo_ms is not None for time in latency.times.values()) else "no-slo"


def has_measured_rows(target: Target) -> bool:
    """Whether the steps that the SLO is judged on are no larger than those that calibrations are fitted to."""
    return max(*target.batch_sizes, target.beam_width or 0) <= MEASURED_ROWS
