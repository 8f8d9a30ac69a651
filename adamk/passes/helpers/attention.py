"""The helper kernels around the library's attention in prefill."""

from collections.abc import Sequence

from adamk.artifact.helpers import GatherArguments, JoinArguments, Launch, WeighArguments
from adamk.graph import Op
from adamk.graph.ops import LatentAttention
from adamk.passes.codegen.symbols import Tables, block, constants, optional_real, real
from adamk.passes.helpers.source import REDUCTION_BYTES, Source, kernel
from adamk.scheduling.prefill_routes import is_scored

LATENTS_HEADER = "prefill/cached_latents.cuh"
_THREADS = 256


def attention_kernels(op: Op, queries: str, number: int, kind: str, page_tokens: int) -> tuple[Launch, list[Source]]:
    header, gather = "prefill/gathered_keys.cuh", "gather_keys"
    if op.is_a(LatentAttention):
        header, gather = LATENTS_HEADER, "gather_latents"

    def source(function: str, arguments: Sequence[str]) -> Source:
        shape = attention_shape(op, kind, page_tokens, THREADS=_THREADS, SCORED=int(is_scored(op)))
        call = f"{function}<S>(args);"
        return kernel(f"{function}_{number}", _THREADS, header, arguments, shape, [call])

    second, arguments = ("weigh_keys", WeighArguments) if is_scored(op) else ("join_parts", JoinArguments)
    launch = Launch(
        kind="gathered",
        inputs=(queries, *op.inputs[3:]),
        weights=tuple(weight.name for weight in op.weights),
        outputs=(op.output,),
        width=op.width,
        entry=f"{gather}_{number}",
        threads=_THREADS,
        smem_bytes=REDUCTION_BYTES,
        second_entry=f"{second}_{number}",
    )
    return launch, [source(gather, GatherArguments._fields), source(second, arguments._fields)]


def attention_shape(op: Op, kind: str, page_tokens: int, **more: int) -> list[str]:
    """Declares the `S` of an attention kernel."""
    if op.is_a(LatentAttention):
        heads, rank, turned, _, _ = LatentAttention.sizes(op)
        sizes = {"HEADS": heads, "KV_HEADS": 1, "RANK": rank, "TURNED": turned}
    else:
        sizes = {name.upper(): op.attrs[name] for name in ("heads", "kv_heads", "head_dim")}
    shape = [
        f"using Type = {kind};",
        constants(**sizes, PAGE_TOKENS=page_tokens, **more),
        f"static constexpr float SCALE = {real(op.attrs['scale'])};",
        *optional_real("CAP", op.attrs.get("cap")),
        *cache_scales(op, tables := Tables()),
        *[constants(SINKS=1)] * (len(op.weights) * (op.kind == "attention")),
    ]
    return [*tables.declarations, *block("struct S", shape, "};")]


def cache_scales(attention: Op, tables: Tables) -> list[str]:
    return tables.cache_scales(attention.attrs.get("key_scales", ()), attention.attrs.get("value_scales", ()))
