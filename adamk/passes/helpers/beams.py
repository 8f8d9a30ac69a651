"""The helper kernels of beam search: the choice of the next beams, and the attention of a wide pass."""

from collections.abc import Sequence
from dataclasses import replace

from adamk.artifact.helpers import BeamKernel, BeamKernels, ChoiceArguments, Launch, Prefill, TotalsArguments
from adamk.graph import Graph, Op
from adamk.graph.ops import LatentAttention
from adamk.graph.ops.attention import LARGEST_WHOLE_HEAD
from adamk.ir.layout import LANES, WARP_HEADS, ceil_div
from adamk.passes.codegen.symbols import block, constants
from adamk.passes.helpers.attention import LATENTS_HEADER, attention_shape
from adamk.passes.helpers.source import REDUCTION_BYTES, Source, arguments_of, kernel
from adamk.spec import MOST_ROWS, WIDEST_BEAM

_SPLITS, _LATENT_WARPS = 4, 4
_PAIRED_HEAD = 128
"""Up to this size, a block takes two heads that have the same keys, and they meet in L1."""
_CONTEXT = ("bundles", "lengths", "tables", "row_pages", "keys", "values", "window", "layer")


def generate_beam_kernels(
    graph: Graph, prefill: Prefill | None, page_tokens: int, width: int
) -> tuple[BeamKernels, list[Source]]:
    totals = BeamKernel("beam_totals", 1024 if graph.vocabulary > 8192 else 128, REDUCTION_BYTES)
    choice = BeamKernel("beam_choice", 2 * WIDEST_BEAM, REDUCTION_BYTES)
    sources = [
        _source(totals, "total_continuations", TotalsArguments._fields, graph),
        _source(choice, "choose_beams", ChoiceArguments._fields, graph),
    ]
    body, attentions = [], dict[str, Source]()
    for launch in prefill.body if prefill and width > MOST_ROWS and not graph.recurrences else ():
        if launch.kind == "gathered":
            op = next(op for op in graph.blocks[launch.block] if op.output in launch.outputs)
            attend = _by_rows if op.is_a(LatentAttention) else _by_bundles
            bundled, attentions[launch.entry] = attend(launch, op, graph.dtype.capitalize(), page_tokens)
        body.append(bundled if launch.kind == "gathered" else launch)
    return BeamKernels(totals, choice, tuple(body)), [*sources, *attentions.values()]


def _source(info: BeamKernel, function: str, arguments: Sequence[str], graph: Graph) -> Source:
    shape = block("struct S", [constants(VOCABULARY=graph.vocabulary, THREADS=info.threads)], "};")
    return kernel(info.entry, info.threads, "ops/beam_choice.cuh", arguments, shape, [f"{function}<S>(args);"])


def _by_rows(attention: Launch, op: Op, kind: str, page_tokens: int) -> tuple[Launch, Source]:
    """The kernel takes absorbed queries, and gives mean latents. Rows that share pages meet in the caches."""
    sizes = LatentAttention.sizes(op)
    launch = replace(
        attention,
        kind="bundles",
        width=sizes.heads * sizes.rank,
        context=("lengths", "tables", "row_pages", "keys", "values"),
        entry=attention.entry.replace("gather_latents", "attend_rows"),
        second_entry="",
        threads=_LATENT_WARPS * LANES,
        blocks=ceil_div(sizes.heads, WARP_HEADS),
        smem_bytes=2 * _LATENT_WARPS * LANES * 16,
    )
    shape = attention_shape(op, kind, page_tokens, THREADS=launch.threads)
    arguments = ("input0", "output0", *launch.context)
    return launch, kernel(launch.entry, launch.threads, LATENTS_HEADER, arguments, shape, ["attend_rows<S>(args);"])


def _by_bundles(attention: Launch, op: Op, kind: str, page_tokens: int) -> tuple[Launch, Source]:
    heads, kv_heads, size = (op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
    parts = 2 if size > LARGEST_WHOLE_HEAD else 1
    block_heads = 2 if size <= _PAIRED_HEAD and heads // kv_heads % 2 == 0 else 1
    launch = replace(
        attention,
        kind="bundles",
        context=_CONTEXT,
        entry=attention.entry.replace("gather_keys", "attend_bundles"),
        second_entry="",
        threads=block_heads * _SPLITS * LANES,
        blocks=parts * heads // block_heads,
        smem_bytes=block_heads * (_SPLITS - 1) * LANES * (size // parts // 2 + 4) * 4,
    )
    shape = attention_shape(op, kind, page_tokens, WARPS=block_heads * _SPLITS, SPLITS=_SPLITS)
    call = f"attend_bundles<S>(args{', args.weight0' * len(op.weights)});"
    header = "prefill/wide_attention.cuh"
    return launch, kernel(launch.entry, launch.threads, header, arguments_of(launch), shape, [call])
