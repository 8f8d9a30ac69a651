"""Prefill's kernels for a recurrent op."""

from collections.abc import Iterator
from dataclasses import replace

from adamk.artifact.helpers import Launch
from adamk.graph import Op
from adamk.graph.op import RecurrentState
from adamk.graph.ops import Recurrent
from adamk.ir.layout import LANES, ceil_div
from adamk.passes.codegen.recurrence import delta_constants
from adamk.passes.codegen.symbols import block, constants
from adamk.passes.helpers.source import Source, arguments_of, kernel
from adamk.scheduling.prefill_routes import scanned_rows

_WARPS = 8
_CHUNK_TOKENS, _ROUND_CHUNKS, _SLOTS, _WARP_ROWS, _TERMS_BYTES = 16, 2, 3, 16, 3328
"""As in kernels/prefill/delta_chunks.cuh, which checks the sizes that follow from them."""


def _scan_shape(state: RecurrentState) -> tuple[int, int, int]:
    """A block's rows of a matrix, its threads, and its shared memory."""
    _, rows, columns = state.matrices
    own = scanned_rows(rows)
    threads = 2 * columns + own + (_ROUND_CHUNKS + own // _WARP_ROWS) * LANES
    return own, threads, _SLOTS * _ROUND_CHUNKS * (_CHUNK_TOKENS * (4 * (columns + own) + 16) + _TERMS_BYTES)


def delta_kernels(op: Op, number: int, kind: str) -> Iterator[tuple[Launch, Source]]:
    """The scan, the convolution's tail, and the gate with its norm."""
    state, threads, scanned = Recurrent().recurrent_state(op), _WARPS * LANES, f"scan of {op.output}"
    (heads, rows, _), (q, k, v, z, *gates) = state.matrices, op.inputs
    weights = {role: weight.name for role, weight in zip(op.definition.weights, op.weights, strict=True)}
    gain = (weights.pop("gain"),) if "gain" in weights else ()
    scan = Launch(
        "runs", (q, k, v, *gates), tuple(weights.values()), (scanned,), op.width, ("runs", "states"), threads=threads
    )
    block_rows, scan_threads, smem_bytes = _scan_shape(state)
    launches = {
        "scan_delta": replace(scan, threads=scan_threads, blocks=heads * rows // block_rows, smem_bytes=smem_bytes),
        "keep_delta_tail": replace(
            scan, inputs=(q, k, v), weights=(), outputs=(), blocks=ceil_div(state.tail[1], 4 * threads)
        ),
        "gate_delta": Launch(
            "heads", (scanned, z), gain, (op.output,), op.width, threads=threads, blocks=ceil_div(heads, _WARPS)
        ),
    }
    sizes = constants(WARPS=_WARPS, BLOCK_ROWS=block_rows, SCAN_THREADS=scan_threads, SCAN_BYTES=smem_bytes)
    shape = [f"using Type = {kind};", *delta_constants(op), sizes]
    for function, launch in launches.items():
        entry, declarations, call = f"{function}_{number}", block("struct S", shape, "};"), f"{function}<S>(args);"
        source = kernel(entry, launch.threads, "prefill/delta_scan.cuh", arguments_of(launch), declarations, [call])
        yield replace(launch, entry=entry), source
