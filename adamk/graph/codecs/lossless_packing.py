"""Between a bf16 matrix and the packed form of lossless.py, on any device.

It is all done in integers, so neither a NaN's payload nor a device's handling of subnormals can change a bit.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from adamk.graph.codecs.grouped import SLAB_ROWS
from adamk.graph.codecs.lossless import (
    CODE_BYTES,
    COLUMNS,
    CROWDED,
    HIGH_BITS,
    LOSSLESS,
    PATCHES,
    RECORD_BYTES,
    SPILL_BYTES,
    UNIT_WEIGHTS,
    UNITS,
)
from adamk.graph.codecs.packing import row_pieces

_SIGN, _MANTISSA_BITS, _BIAS, _TOP_EXPONENT = -0x8000, 7, 127, 15
_CODES = _TOP_EXPONENT + 1 << _MANTISSA_BITS
"""Without their signs."""
_KEPT = HIGH_BITS * 0x01010101 - 2**32
"""Of four high bytes, as an int32."""
_ADDRESS = slice(3, 11, 2)
"""Among the halves of a crowded record's patches."""


@dataclass(frozen=True)
class PackedMatrix:
    """Its records hold addresses in its spill, so the spill must stay where it is."""

    records: Tensor
    """uint8, in `LOSSLESS.stored_shape`."""
    spill: Tensor
    """uint8 `[crowded records, SPILL_BYTES]`, in their order."""
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + self.spill.nbytes


def pack(matrix: Tensor) -> PackedMatrix:
    """On the device of `matrix`, which may be a stack. The host waits for it twice in each of `row_pieces`."""
    if matrix.dtype != torch.bfloat16:
        raise ValueError(f"only bf16 is packed without loss, and this is {matrix.dtype}")
    bits = matrix.detach().flatten(0, -2).view(torch.int16)
    records = bits.new_empty(LOSSLESS.stored_shape(*matrix.shape), dtype=torch.uint8)
    places, spills = [], []
    for rows, slabs in row_pieces(bits.shape, bits.device):
        crowded, spill = _pack_piece(bits[rows], records[slabs].view(-1, RECORD_BYTES))
        places.append(crowded + slabs.start * records.shape[1] // RECORD_BYTES)
        spills.append(spill)
    spill = torch.cat(spills)
    addresses = spill.data_ptr() + SPILL_BYTES * torch.arange(len(spill), device=spill.device)
    _patch_halves(records)[torch.cat(places), _ADDRESS] = addresses[:, None].view(torch.int16)
    return PackedMatrix(records, spill, tuple(matrix.shape))


def unpack(packed: PackedMatrix) -> Tensor:
    """The matrix, with the very bits that it had."""
    matrix = packed.records.new_empty(packed.shape, dtype=torch.int16)
    bits, spilled = matrix.view(-1, packed.shape[-1]), 0
    for rows, slabs in row_pieces(bits.shape, bits.device):
        records = packed.records[slabs]
        values, crowded = _unpack_piece(records.view(-1, RECORD_BYTES), packed.spill[spilled:])
        # From slab, record, unit, row, lane, run, column.
        values = values.view(len(records), -1, UNITS, SLAB_ROWS, 4, 2, 8).permute(0, 3, 1, 2, 5, 4, 6)
        bits[rows] = values.reshape(len(records) * SLAB_ROWS, -1)[: rows.stop - rows.start, : bits.shape[1]]
        spilled += crowded
    return matrix.view(torch.bfloat16)


def _pack_piece(bits: Tensor, records: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `records`, but for the addresses. Gives the numbers of the crowded ones, and their spill."""
    bits = functional.pad(bits, (0, -bits.shape[1] % COLUMNS, 0, -len(bits) % SLAB_ROWS))
    # From slab, row, record, unit, run, lane, column.
    bits = bits.reshape(len(bits) // SLAB_ROWS, SLAB_ROWS, -1, UNITS, 2, 4, 8).permute(0, 2, 3, 1, 5, 4, 6)
    bits = bits.reshape(len(records), UNITS, SLAB_ROWS, -1)
    magnitudes = bits & ~_SIGN
    exponents = magnitudes >> _MANTISSA_BITS
    shifts = (exponents.amax(3, keepdim=True).amax(1, keepdim=True) - _TOP_EXPONENT).clamp_(0, _BIAS)
    # An exponent goes down as far as 1. For the rest of the shift, the mantissa moves.
    steps = torch.minimum(exponents.sub_(1).clamp_(min=0), shifts)
    moves = (shifts - steps).clamp_(max=_MANTISSA_BITS + 1)
    lowered = magnitudes.sub_(steps, alpha=1 << _MANTISSA_BITS)
    codes = lowered >> moves
    misfits = ((codes << moves != lowered) | (codes >= _CODES)).flatten(1)
    codes = codes.bitwise_or_(bits & _SIGN).flatten(1).masked_fill_(misfits, 0)
    bits = bits.flatten(1)

    counts = misfits.sum(1, dtype=torch.int16)
    is_crowded = counts > PATCHES
    crowded = is_crowded.nonzero()[:, 0]
    record, place = misfits.index_fill_(0, crowded, False).nonzero().unbind(1)
    slot = torch.arange(len(record), device=bits.device) - torch.searchsorted(record.contiguous(), record.contiguous())
    records[:, CODE_BYTES:] = 0
    halves = _patch_halves(records)
    halves[record, 2 * slot] = (UNIT_WEIGHTS << place // UNIT_WEIGHTS | place % UNIT_WEIGHTS).short()
    halves[record, 2 * slot + 1] = bits[record, place]
    halves[:, 0].masked_fill_(is_crowded, CROWDED)
    records[:, -SLAB_ROWS:] = (shifts.flatten(1) + _BIAS).masked_fill_(is_crowded[:, None], 0)

    codes[crowded] = bits[crowded]
    low, high = codes.view(torch.uint8).view(len(records), UNITS, UNIT_WEIGHTS, 2).unbind(3)
    units, high = _units(records), high.contiguous().view(torch.int32)
    units[..., :UNIT_WEIGHTS] = low
    units[..., UNIT_WEIGHTS:] = _folded(high & _KEPT).view(torch.uint8)
    return crowded, _folded(high[crowded] & ~_KEPT).flatten(1).view(torch.uint8)


def _unpack_piece(records: Tensor, spill: Tensor) -> tuple[Tensor, int]:
    """Each record's weights in its own order, and how much of the start of `spill` they took."""
    units, halves = _units(records), _patch_halves(records)
    is_crowded = halves[:, 0] == CROWDED
    high = _unfolded(units[..., UNIT_WEIGHTS:].contiguous().view(torch.int32)) & _KEPT
    crowded = int(is_crowded.sum())
    high[is_crowded] |= (
        _unfolded(spill[:crowded].view(torch.int32).view(crowded, UNITS, SPILL_BYTES // UNITS // 4)) & ~_KEPT
    )
    codes = torch.stack((units[..., :UNIT_WEIGHTS], high.view(torch.uint8)), dim=3).view(torch.int16)
    codes = codes.view(len(records), UNITS, SLAB_ROWS, -1)

    shifts = (records[:, None, -SLAB_ROWS:, None].short() - _BIAS).clamp_(min=0)
    magnitudes = codes & ~_SIGN
    # A subnormal code's mantissa moves up until it is normal. The rest of the shift goes to the exponent.
    lengths = torch.frexp(magnitudes.float()).exponent.short()
    moves = torch.minimum((_MANTISSA_BITS + 1 - lengths).clamp_(min=0), shifts)
    raised = (magnitudes << moves) + (shifts - moves << _MANTISSA_BITS)
    bits = (raised.masked_fill_(magnitudes == 0, 0) | codes & _SIGN).flatten(1)

    record, slot = ((halves[:, 0::2] != 0) & ~is_crowded[:, None]).nonzero().unbind(1)
    mark = halves[record, 2 * slot]
    unit = torch.frexp((mark // UNIT_WEIGHTS).float()).exponent.long() - 1
    bits[record, unit * UNIT_WEIGHTS + mark % UNIT_WEIGHTS] = halves[record, 2 * slot + 1]
    return bits, crowded


def _units(records: Tensor) -> Tensor:
    return records[:, :CODE_BYTES].view(len(records), UNITS, -1)


def _patch_halves(records: Tensor) -> Tensor:
    return records.view(-1, RECORD_BYTES)[:, CODE_BYTES:-SLAB_ROWS].view(torch.int16)


def _folded(words: Tensor) -> Tensor:
    """Each two words as one. Rotated by 4, the bits in use in the second fall just where the first has none."""
    return words[..., 0::2] | _rotated(words[..., 1::2], 28)


def _unfolded(words: Tensor) -> Tensor:
    """The reverse, with the other word's bits left in each."""
    return torch.stack((words, _rotated(words, 4)), dim=-1).flatten(-2)


def _rotated(words: Tensor, left: int) -> Tensor:
    return words << left | words >> 32 - left & (1 << left) - 1
