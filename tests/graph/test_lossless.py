"""The lossless codec gives back every bit."""

import pytest
import torch

from adamk.graph.codecs import LOSSLESS, packing
from adamk.graph.codecs.lossless import PATCHES, SPILL_BYTES
from adamk.graph.codecs.lossless_packing import pack, unpack

EVERY_PATTERN = torch.arange(-(2**15), 2**15, dtype=torch.int16)


def round_trip(matrix):
    before = matrix.clone()
    packed = pack(matrix)
    assert packed.records.nbytes == LOSSLESS.size_bytes(*matrix.shape)
    assert torch.equal(unpack(packed).view(torch.int16), before.view(torch.int16))
    assert torch.equal(matrix.view(torch.int16), before.view(torch.int16))
    return packed


def mixed(generator, shape, rate):
    """Rows of any magnitude, with arbitrary bit patterns among them at this rate."""
    scales = torch.randint(-140, 128, (*shape[:-1], 1), generator=generator).clamp(max=10 if rate < 0.01 else 127)
    matrix = (torch.randn(shape, generator=generator).double() * 2.0 ** scales.double()).bfloat16()
    noise = torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16).view(torch.bfloat16)
    return torch.where(torch.rand(shape, generator=generator) < rate, noise, matrix)


def test_every_pattern_survives_in_order_and_shuffled():
    order = torch.randperm(2**16, generator=torch.Generator().manual_seed(0))
    for patterns in (EVERY_PATTERN, EVERY_PATTERN[order]):
        round_trip(patterns.view(torch.bfloat16).view(-1, 512))


@pytest.mark.parametrize("top", [18, 124, 255])
def test_every_pattern_survives_as_a_code_or_a_patch(top):
    """A record has five of them, in a row with a weight of the exponent `top`, so none needs the spill."""
    patterns = torch.cat([EVERY_PATTERN, EVERY_PATTERN[:4]]).view(-1, PATCHES - 1)
    records = torch.zeros(len(patterns), 8, 256, dtype=torch.int16)
    records[:, top % 8, 0], records[:, top % 8, 51::51] = top << 7, patterns
    assert not len(round_trip(records.view(torch.bfloat16)).spill)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_any_mix_survive(seed, monkeypatch):
    monkeypatch.setitem(packing._PIECE_WEIGHTS, "cpu", 9000)
    generator = torch.Generator().manual_seed(seed)
    experts, rows, columns = (int(torch.randint(1, most, (), generator=generator)) for most in (4, 70, 900))
    shape = (experts, rows, columns)[seed % 2 :]
    round_trip(mixed(generator, shape, (0, 0.001, 0.003, 1)[seed // 2 % 4]))


def test_a_record_spills_only_when_its_patches_run_out():
    matrix = torch.ones(16, 512, dtype=torch.bfloat16)
    matrix[9, 256 : 256 + PATCHES] = 1e-30
    assert round_trip(matrix).spill.shape == (0, SPILL_BYTES)
    matrix[15, 511] = torch.nan
    assert round_trip(matrix).spill.shape == (1, SPILL_BYTES)


def test_usual_and_pruned_weights_take_12_bits_and_the_worst_16():
    generator = torch.Generator().manual_seed(0)
    usual = (0.02 * torch.randn(256, 1024, generator=generator)).bfloat16()
    pruned = usual * (torch.arange(1024) % 4 < 2)
    worst = torch.randint(-(2**15), 2**15, usual.shape, generator=generator, dtype=torch.int16).view(torch.bfloat16)
    assert [8 * round_trip(it).nbytes / it.numel() for it in (usual, pruned, worst)] == [12.125, 12.125, 16.125]


def test_other_types_are_refused():
    with pytest.raises(ValueError, match="only bf16"):
        pack(torch.ones(8, 256, dtype=torch.float16))
