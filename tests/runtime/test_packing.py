import random

import pytest
import torch

from adamk.errors import InputError
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import SCALE_TYPES, Quantised, dequantise, pack


@pytest.mark.parametrize("seed", range(60))
def test_packing_keeps_every_weight(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind = draw.choice(["int4", "int8", "fp8"])
    symmetric = kind == "fp8" or draw.random() < 0.5
    form = WeightFormat(kind, draw.choice([0, 32, 64, 128, 256]), symmetric, draw.choice(["fp16", "bf16", "fp32"]))
    rows, columns = draw.randint(1, 40), 8 * draw.randint(1, 80)
    codes = torch.randint(1 << form.bits, (rows, columns), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0
    scales = torch.randn(rows, form.groups(columns)).to(SCALE_TYPES[form.scale_type])
    zeros = None if symmetric else torch.randint((1 << form.bits) + 1, scales.shape)

    packed = pack(Quantised(codes, scales, zeros), form)

    group = torch.arange(columns) // (form.group or columns)
    if kind == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float() - (2 ** (form.bits - 1) if symmetric else zeros[:, group])
    assert packed.shape == form.stored_shape(rows, columns)
    assert torch.equal(dequantise(packed, form, (rows, columns), torch.float32), values * scales.float()[:, group])
    assert WeightFormat.parse(str(form)) == form


def test_four_bits_in_groups_of_128_take_an_eighth_of_a_bit_more():
    assert WeightFormat.parse("int4/g128/sym/fp16").size_bytes(4096, 4096) * 8 == 4096 * 4096 * 4.125


@pytest.mark.parametrize("text", ["int4/g16/sym/fp16", "int4/g96/sym/fp16", "fp8/row/asym/fp32", "int3/row/sym/fp16"])
def test_other_formats_are_refused(text):
    with pytest.raises(InputError):
        WeightFormat.parse(text)
