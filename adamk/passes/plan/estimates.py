"""A deployment's memory, its limits and predicted times, and the verdict on them."""

from collections.abc import Collection, Iterator
from math import prod

from adamk.artifact.helpers import unpack_scratch_bytes
from adamk.artifact.plan import Latency, Memory, Time, Verdict
from adamk.graph import Graph, cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.quantised import own_copies
from adamk.ir.layout import MEASURED_ROWS, round_up
from adamk.spec import MOST_ROWS, GpuSpec, SloSpec, Target

GIB = 2**30
CONTEXT_BYTES = 768 * 2**20
"""An allowance for the CUDA context, cuBLAS, the logits and the kernel's scratch."""
NCCL_BYTES = 512 * 2**20
"""An allowance on each of several cards, for NCCL's kernels and buffers."""
MARGINS = {True: 0.10, False: 0.25}
"""By whether the card is calibrated."""
PREFILL_STREAM_SHARE, PREFILL_TENSOR_SHARE, PREFILL_OP_MS = 0.8, 0.5, 0.03
"""Assumed, not measured: the shares of the datasheet that PyTorch's prefill reaches, and its launches for an op."""
PREFILL_LINK_SHARE = 0.5
"""Assumed too: the share of a link's rate that prefill's collectives reach."""
CHOICE_PASSES, CHOICE_MS = 6, 0.2
"""Assumed too: how often the choice of the next beams moves their logits, and what its small operations take."""


def memory_of(graph: Graph, target: Target) -> Memory:
    """On one card. `graph` is one rank's."""
    batch, context = target.batch_sizes[-1], target.max_context
    held = (1, target.cache_tokens) if target.cache_tokens else (batch, context)
    weights, cache = cost.weight_bytes(graph), cost.cache_bytes(graph, *held, target.page_tokens)
    # Prefill of one full row keeps up to four of the widest values alive.
    working = CONTEXT_BYTES + 4 * context * cost.widest_value(graph) * ELEMENT_BYTES
    working += unpack_scratch_bytes(graph) + NCCL_BYTES * (graph.ranks > 1)
    beam_tokens = 0 if target.cache_tokens else target.beam_pages * target.page_tokens
    if width := target.beam_width:
        cache += beam_tokens * cost.token_bytes(graph)
        working += cost.search_bytes(graph, width + batch)
        working += unpack_scratch_bytes(graph) * (width > MOST_ROWS)
    copy = sum(map(cost.tensor_bytes(graph).__getitem__, own_copies(graph))) if graph.ranks == 1 else 0
    active = cost.active_bytes(graph) if graph.route else None
    draft_tokens = held[0] * round_up(held[1], target.page_tokens) + beam_tokens
    draft = target.draft_bytes[0] + target.draft_bytes[1] * draft_tokens
    others = draft, target.catalogue_bytes, cost.copy_bytes(graph, target.packable)
    needed = weights + cache + working + sum(others)
    return Memory(weights, cache, working, needed, target.gpu.memory_bytes, copy, active, *others)


def explain_misfit(memory: Memory, target: Target) -> str:
    who = "It" if target.gpu.count == 1 else f"Each of the {target.gpu.count} cards"
    parts = {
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


def latency_of(
    graph: Graph, target: Target, slo: SloSpec, step_ms: float, calibrated: bool, beams_ms: float = 0
) -> Latency:
    """One prompt is prefilled alone, and then decodes in a full batch, at `step_ms` a token.

    With a beam, the request is a search that runs alone instead, and `beams_ms` is for a step of `beam_rows`.
    """
    gpu, batch, context = target.gpu, target.batch_sizes[-1], target.max_context
    step_limit = limit_ms(graph, gpu, batch, context, target.packable)
    first_limit, first = _prefill_ms(graph, gpu, slo.prompt_tokens)
    each_limit, each = _search_step_ms(graph, target, slo, beams_ms) if target.beam_width else (step_limit, step_ms)
    steps = slo.output_tokens - 1
    return Latency(
        batch=batch,
        context=context,
        prompt_tokens=slo.prompt_tokens,
        output_tokens=slo.output_tokens,
        margin=MARGINS[calibrated],
        tpot=Time(step_limit, step_ms, slo.tpot_ms),
        ttft=Time(round(first_limit, 6), round(first, 6), slo.ttft_ms),
        request=Time(round(first_limit + steps * each_limit, 6), round(first + steps * each, 6), slo.request_ms),
        beam_width=target.beam_width,
    )


def beam_rows(target: Target) -> int:
    """Of the kernel that scores the widest beam, in several launches if need be. 0 without a beam."""
    return min(target.beam_width or 0, MOST_ROWS)


def search_context(target: Target, slo: SloSpec) -> int:
    return min(slo.prompt_tokens + slo.output_tokens - 1, target.max_context)


def _search_step_ms(graph: Graph, target: Target, slo: SloSpec, beams_ms: float) -> tuple[float, float]:
    """The limit, which reads the prompt's cache once, and the prediction by the quickest route."""
    gpu, width, context = target.gpu, target.beam_width or 0, search_context(target, slo)
    wide_limit, wide_ms = _prefill_ms(graph, gpu, width)
    if target.packable:  # The kernel then reads fewer bytes than prefill does.
        wide_limit = cost.prefill_flops(graph, width) / gpu.tensor_tflops / 1e9
    limit = max(limit_ms(graph, gpu, 1, min(slo.prompt_tokens, context), target.packable), wide_limit)
    scoring = -(-width // MOST_ROWS) * beams_ms
    bytes_a_ms = gpu.bandwidth_gb_s * 1e6 * PREFILL_STREAM_SHARE
    if width > MOST_ROWS:
        scoring = min(scoring, wide_ms + width * context * cost.token_bytes(graph) / bytes_a_ms)
    # On average half of a page is copied, which reads and writes it twice.
    moved = CHOICE_PASSES * cost.logit_bytes(graph, width) + 2 * width * target.page_tokens * cost.token_bytes(graph)
    return limit, max(scoring + moved / bytes_a_ms + CHOICE_MS, limit)


def _prefill_ms(graph: Graph, gpu: GpuSpec, tokens: int) -> tuple[float, float]:
    """The limit and the prediction."""
    reading = limit_ms(graph, gpu, 1, 0)
    computing = cost.prefill_flops(graph, tokens) / gpu.tensor_tflops / 1e9
    launching = PREFILL_OP_MS * len(list(graph.layer_ops()))
    sending = _prefill_link_bytes(graph, tokens) / gpu.link_gb_s / 1e6
    # Prefill reads a packed matrix and writes it in 16 bits, and then its product reads that.
    packed, unpacked = (size / gpu.bandwidth_gb_s / 1e6 for size in _packed_matrix_bytes(graph))
    streamed = reading
    if experts := cost.expected_experts(graph, tokens):  # A prompt meets more of them than a token does.
        streamed = cost.step_bytes(graph, 1, 0, experts) / gpu.bandwidth_gb_s / 1e6
    products = max((max(streamed, packed) - packed + unpacked) / PREFILL_STREAM_SHARE, computing / PREFILL_TENSOR_SHARE)
    working = (packed + unpacked) / PREFILL_STREAM_SHARE + products + sending / PREFILL_LINK_SHARE
    return max(reading, computing, sending), max(working, launching)


def _packed_matrix_bytes(graph: Graph) -> tuple[int, int]:
    """As they are, and in 16 bits."""
    shapes, formats = graph.tensors(), graph.formats()
    packed = sum(form.size_bytes(*shapes[name]) for name, form in formats.items())
    return packed, sum(prod(shapes[name]) for name in formats) * ELEMENT_BYTES


def _prefill_link_bytes(graph: Graph, tokens: int) -> int:
    """What one card sends: its terms of the others' shares of each sum, and then its own share to them all."""
    columns = sum(op.width for op, _ in graph.layer_ops() if op.kind == "all_reduce")
    return 2 * tokens * columns * ELEMENT_BYTES * (graph.ranks - 1) // graph.ranks


def verdict_of(memory: Memory, latency: Latency) -> Verdict:
    if not memory.fits or latency.ruled_out:
        return "impossible"
    if latency.missed:
        return "misses"
    return "meets" if any(time.slo_ms is not None for time in latency.times.values()) else "no-slo"


def has_measured_rows(target: Target) -> bool:
    """Whether the steps that the SLO is judged on are no larger than those that calibrations are fitted to."""
    return max(*target.batch_sizes, target.beam_width or 0) <= MEASURED_ROWS


def reasons_for(memory: Memory, latency: Latency, target: Target, calibrated: bool) -> Iterator[str]:
    if not memory.fits:
        yield explain_misfit(memory, target)
    request = f"A search of width {latency.beam_width} with" if latency.beam_width else "A request of"
    subjects = {
        "tpot_ms": f"A token at batch {latency.batch} and context {latency.context}",
        "ttft_ms": f"The first token of a prompt of {latency.prompt_tokens}",
        "request_ms": f"{request} {latency.prompt_tokens} tokens in and {latency.output_tokens} out",
    }
    for key, time in latency.times.items():
        if time.slo_ms is None:
            continue
        goal = f"slo.{key}={time.slo_ms:g}"
        if key in latency.ruled_out:
            yield f"{subjects[key]} has a limit of {_ms(time.limit_ms, time.slo_ms)}, so no kernel can meet {goal}."
            continue
        basis = "" if key == "tpot_ms" else " from assumed figures for prefill"
        uncalibrated = "an uncalibrated card" if target.gpu.count == 1 else "several cards, which are not calibrated,"
        uncalibrated = uncalibrated if has_measured_rows(target) else f"more than {MEASURED_ROWS} rows"
        card = "" if calibrated else f" for {uncalibrated}"
        yield (
            f"{subjects[key]} is predicted{basis} to take {_ms(time.predicted_ms, time.slo_ms)}. With the margin of "
            f"{latency.margin:.0%}{card} that is {_ms(latency.needed_ms(time), time.slo_ms)}, "
            f"{'over' if key in latency.missed else 'within'} {goal}."
        )
    if target.cache_tokens and (share := target.cache_tokens // latency.batch) < latency.context:
        yield (
            f"The KV cache holds a full batch up to about {share} tokens a sequence. Beyond that, requests wait or are "
            "paused, which these times do not count."
        )
    length = latency.prompt_tokens + latency.output_tokens
    if length > latency.context and (latency.ttft.slo_ms or latency.request.slo_ms):
        yield (
            f"The SLO's request of {length} tokens is longer than batch.max_context={latency.context}, so this build "
            "cannot serve it whole. Set slo.prompt_tokens and slo.output_tokens, or a longer context."
        )


def _ms(value: float, goal: float) -> str:
    """With enough digits to show which side of the goal it lies on."""
    least = 1 if value >= 10 else 2 if value >= 1 else 3
    digits = next((n for n in range(least, 7) if (round(value, n) > goal) == (value > goal)), 7)
    return f"{value:.{digits}f} ms"
