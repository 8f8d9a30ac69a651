"""Limits and predictions for a token, the first token and a request."""

from math import prod

from adamk.artifact import cost
from adamk.artifact.graph import Graph
from adamk.artifact.plan import Latency, Time
from adamk.spec import GpuSpec, SloSpec, Target

MARGINS = {True: 0.10, False: 0.25}
"""By whether the card is calibrated."""
PREFILL_STREAM_SHARE, PREFILL_TENSOR_SHARE, PREFILL_OP_MS = 0.8, 0.5, 0.03
"""Assumed, not measured: the shares of the datasheet that PyTorch's prefill reaches, and its launches for an op."""
PREFILL_LINK_SHARE = 0.5
"""Assumed too: the share of a link's rate that prefill's collectives reach."""


def limit_ms(graph: Graph, gpu: GpuSpec, batch: int, context: int) -> float:
    return round(cost.step_bytes(graph, batch, context) / gpu.bandwidth_gb_s / 1e6, 6)


def latency_of(graph: Graph, target: Target, slo: SloSpec, step_ms: float, calibrated: bool) -> Latency:
    """One prompt is prefilled alone, and then decodes in a full batch, at `step_ms` a token."""
    gpu, batch, context = target.gpu, target.batch_sizes[-1], target.max_context
    step_limit = limit_ms(graph, gpu, batch, context)
    reading = limit_ms(graph, gpu, 1, 0)
    computing = _prefill_flops(graph, slo.prompt_tokens) / gpu.tensor_tflops / 1e9
    launching = PREFILL_OP_MS * graph.layers * len(graph.body)
    sending = _prefill_link_bytes(graph, slo.prompt_tokens) / gpu.link_gb_s / 1e6
    first_limit = max(reading, computing, sending)
    # Prefill reads a packed matrix and writes it in 16 bits, and then its product reads that.
    packed, unpacked = (size / gpu.bandwidth_gb_s / 1e6 for size in _packed_matrix_bytes(graph))
    streamed = reading
    if experts := cost.expected_experts(graph, slo.prompt_tokens):  # A prompt meets more of them than a token does.
        streamed = cost.step_bytes(graph, 1, 0, experts) / gpu.bandwidth_gb_s / 1e6
    products = max((max(streamed, packed) - packed + unpacked) / PREFILL_STREAM_SHARE, computing / PREFILL_TENSOR_SHARE)
    first = max((packed + unpacked) / PREFILL_STREAM_SHARE + products + sending / PREFILL_LINK_SHARE, launching)
    steps = slo.output_tokens - 1
    return Latency(
        batch=batch,
        context=context,
        prompt_tokens=slo.prompt_tokens,
        output_tokens=slo.output_tokens,
        margin=MARGINS[calibrated],
        tpot=Time(step_limit, step_ms, slo.tpot_ms),
        ttft=Time(round(first_limit, 6), round(first, 6), slo.ttft_ms),
        request=Time(round(first_limit + steps * step_limit, 6), round(first + steps * step_ms, 6), slo.request_ms),
    )


def _packed_matrix_bytes(graph: Graph) -> tuple[int, int]:
    """As they are, and in 16 bits."""
    shapes, formats = graph.tensors(), graph.formats()
    packed = sum(form.packed_bytes(*shapes[name]) for name, form in formats.items())
    return packed, sum(prod(shapes[name]) for name in formats) * cost.ELEMENT_BYTES


def _prefill_link_bytes(graph: Graph, tokens: int) -> int:
    """What one card sends: its terms of the others' shares of each sum, and then its own share to them all."""
    columns = graph.layers * sum(op.width for op in graph.body if op.kind == "all_reduce")
    return 2 * tokens * columns * cost.ELEMENT_BYTES * (graph.ranks - 1) // graph.ranks


def _prefill_flops(graph: Graph, tokens: int) -> int:
    attrs = graph.attention.attrs
    reaches = (min(window or tokens, tokens) for window in attrs["windows"])
    pairs = sum(reach * (reach + 1) // 2 + (tokens - reach) * reach for reach in reaches)
    return int(2 * tokens * cost.layer_matrix_elements(graph) + 4 * pairs * attrs["heads"] * attrs["head_dim"])
