"""The helper kernels around the library's attention in prefill."""

from collections.abc import Sequence

from adamk.artifact.helpers import GatherArguments, JoinArguments, Launch, WeighArguments
from adamk.graph import Op
from adamk.passes.codegen.symbols import Tables, block, constants, optional_real, real
from adamk.passes.helpers.source import REDUCTION_BYTES, Source, kernel
from adamk.scheduling.prefill_routes import is_scored

_THREADS = 256


def attention_kernels(op: Op, queries: str, number: int, kind: str, page_tokens: int) -> tuple[Launch, list[Source]]:
    def source(function: str, arguments: Sequence[str]) -> Source:
        shape = attention_shape(op, kind, page_tokens, THREADS=_THREADS, SCORED=int(is_scored(op)))
        call = f"{function}<S>(args);"
        return kernel(f"{function}_{number}", _THREADS, "prefill/gathered_keys.cuh", arguments, shape, [call])

    second, arguments = ("weigh_keys", WeighArguments) if is_scored(op) else ("join_parts", JoinArguments)
    launch = Launch(
        kind="gathered",
        inputs=(queries,),
        weights=tuple(weight.name for weight in op.weights),
        outputs=(op.output,),
        width=op.width,
        entry=f"gather_keys_{number}",
        threads=_THREADS,
        smem_bytes=REDUCTION_BYTES,
        second_entry=f"{second}_{number}",
    )
    return launch, [source("gather_keys", GatherArguments._fields), source(second, arguments._fields)]


def attention_shape(op: Op, kind: str, page_tokens: int, **more: int) -> list[str]:
    """Declares the `S` of an attention kernel."""
    heads, kv_heads, size = (op.attrs[name] for name in ("heads", "kv_heads", "head_dim"))
    shape = [
        f"using Type = {kind};",
        constants(HEADS=heads, KV_HEADS=kv_heads, HEAD_DIM=size, PAGE_TOKENS=page_tokens, **more),
        f"static constexpr float SCALE = {real(op.attrs['scale'])};",
        *optional_real("CAP", op.attrs.get("cap")),
        *cache_scales(op, tables := Tables()),
        *[constants(SINKS=1)] * len(op.weights),
    ]
    return [*tables.declarations, *block("struct S", shape, "};")]


def cache_scales(attention: Op, tables: Tables) -> list[str]:
    return tables.cache_scales(attention.attrs.get("key_scales", ()), attention.attrs.get("value_scales", ()))
