"""Prefill's kernels for a recurrent op."""

from collections.abc import Iterator
from dataclasses import replace

from adamk.artifact.helpers import Launch
from adamk.graph import Op
from adamk.graph.ops import Recurrent
from adamk.ir.layout import LANES, STATE_ROWS, ceil_div, record_bytes
from adamk.passes.codegen.recurrence import delta_constants
from adamk.passes.codegen.symbols import block, constants
from adamk.passes.helpers.source import Source, arguments_of, kernel

_WARPS, _CHUNK_TOKENS = 8, 32


def delta_kernels(op: Op, number: int, kind: str) -> Iterator[tuple[Launch, Source]]:
    """The scan, the convolution's tail, and the gate with its norm."""
    state, threads, scanned = Recurrent().recurrent_state(op), _WARPS * LANES, f"scan of {op.output}"
    (heads, rows, _), (q, k, v, z, *gates) = state.matrices, op.inputs
    weights = {role: weight.name for role, weight in zip(op.definition.weights, op.weights, strict=True)}
    gain = (weights.pop("gain"),) if "gain" in weights else ()
    scan = Launch(
        "runs", (q, k, v, *gates), tuple(weights.values()), (scanned,), op.width, ("runs", "states"), threads=threads
    )
    launches = {
        "scan_delta": replace(
            scan, blocks=heads * rows // (_WARPS * STATE_ROWS), smem_bytes=_CHUNK_TOKENS * record_bytes(state)
        ),
        "keep_delta_tail": replace(
            scan, inputs=(q, k, v), weights=(), outputs=(), blocks=ceil_div(state.tail[1], 4 * threads)
        ),
        "gate_delta": Launch(
            "heads", (scanned, z), gain, (op.output,), op.width, threads=threads, blocks=ceil_div(heads, _WARPS)
        ),
    }
    shape = [f"using Type = {kind};", *delta_constants(op), constants(WARPS=_WARPS, CHUNK_TOKENS=_CHUNK_TOKENS)]
    for function, launch in launches.items():
        entry, declarations, call = f"{function}_{number}", block("struct S", shape, "};"), f"{function}<S>(args);"
        source = kernel(entry, threads, "prefill/delta_scan.cuh", arguments_of(launch), declarations, [call])
        yield replace(launch, entry=entry), source
