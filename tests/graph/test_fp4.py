"""The 4-bit floats: their values, their rounding and their packing."""

import pytest
import torch

from adamk.graph.codecs import MXFP4, NVFP4, WeightFormat, fp4
from adamk.graph.codecs.packing import Quantised, dequantise, pack
from adamk.runtime.weights.converting import quantise_packed

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
VALUES = torch.tensor([*MAGNITUDES, *(-it for it in MAGNITUDES)])


def any_matrix(form, shape, generator):
    """Every code, and every scale of a block, over many powers of two."""
    rows, columns = shape
    codes = torch.randint(16, shape, generator=generator).byte()
    scales = 2.0 ** torch.randint(-18, 2, (rows, form.groups(columns)), generator=generator)
    if form == MXFP4:
        return Quantised(codes, scales)
    blocks = torch.randint(127, (rows, -(-columns // 16)), generator=generator).byte().view(torch.float8_e4m3fn)
    return Quantised(codes, scales * torch.rand(rows, 1, generator=generator), None, blocks.half())


@pytest.mark.parametrize("shape", [(8, 128), (3, 32), (45, 2880), (9, 200)])
@pytest.mark.parametrize("form", [MXFP4, NVFP4], ids=str)
def test_a_packed_matrix_has_its_codes_values_times_its_scales(form, shape):
    matrix, columns = any_matrix(form, shape, torch.Generator().manual_seed(0)), torch.arange(shape[1])
    wanted = VALUES[matrix.codes.long()] * (1 if matrix.blocks is None else matrix.blocks[:, columns // 16])
    wanted *= matrix.scales[:, columns // (form.group or shape[1])]
    packed = pack(matrix, form)
    assert packed.shape == form.stored_shape(*shape)
    assert torch.equal(dequantise(packed, form, shape, torch.float32), wanted)


def test_the_formats_have_their_names_and_sizes():
    assert [(WeightFormat.parse(it), WeightFormat.parse(it).label) for it in ("mxfp4", "nvfp4")] == [
        (MXFP4, "mxfp4"), (NVFP4, "nvfp4"),
    ]  # fmt: skip
    assert [form.size_bytes(8, 128) * 8 / 1024 for form in (MXFP4, NVFP4)] == [4.25, 4.75]


def test_a_number_rounds_to_the_nearest_code_and_a_tie_to_the_even_one():
    numbers = torch.linspace(-8, 8, 1000)
    assert torch.equal(fp4.values_of(fp4.nearest_codes(numbers)), VALUES[(numbers[:, None] - VALUES).abs().argmin(1)])
    assert fp4.nearest_codes((VALUES[:7] + VALUES[1:8]) / 2).tolist() == [0, 2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("form", [MXFP4, NVFP4], ids=str)
def test_rounding_stays_near_keeps_zeros_and_hides_no_nan(form):
    matrix = torch.randn(16, 200, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 16)[:, None]
    matrix[3], matrix[4, 7], matrix[5, 7] = 0, torch.nan, torch.inf
    rounded = dequantise(quantise_packed(matrix, form), form, matrix.shape, torch.float32)
    assert not rounded[3].any() and not rounded[4:6, 7].isfinite().any()
    assert ((rounded - matrix).norm(dim=1) / matrix.norm(dim=1))[[0, 1, 2, *range(6, 16)]].max() < 0.15
