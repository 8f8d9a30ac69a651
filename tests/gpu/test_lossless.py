"""Lossless packing on a card: the codec in its own kernels, the product, and a whole model. `-rP` shows the times."""

import time
from dataclasses import asdict

import pytest
import torch

import adamk
from adamk.graph.codecs.lossless_packing import pack, unpack
from adamk.measure.local import spec_of
from adamk.measure.reference import distance
from adamk.runtime import FrozenWeights
from adamk.runtime.device.host import describe, select_device
from adamk.runtime.weights import lossless as copies
from adamk.verify.logits import check_logits
from tests.graph.test_lossless import mixed
from tests.graphs import decoder
from tests.kernels import lossless
from tests.kernels.rig import Rig

pytestmark = pytest.mark.gpu
PATHS = ("bulk", "cp.async")


@pytest.mark.parametrize("rate", [0, 0.002, 1])
def test_the_card_packs_as_a_cpu_does(rate):
    matrix = mixed(torch.Generator().manual_seed(0), (4099, 4200), rate)
    here, there = pack(matrix), pack(matrix.cuda())
    assert torch.equal(unpack(there).cpu().view(torch.int16), matrix.view(torch.int16))
    assert torch.equal(there.spill.cpu(), here.spill)


@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 8, "direct": 1}, {"batch": 64, "batch_splits": 2}])
@pytest.mark.parametrize("code_path", PATHS)
def test_every_weight_reaches_the_tensor_cores_as_it_was(code_path, options):
    lossless.assert_every_weight_counts("cuda", code_path=code_path, **options)


@pytest.mark.parametrize("code_path", PATHS)
def test_trained_weights(code_path):
    try:
        trained = lossless.smollm2()
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be had ({error}). ADAMK_TEST_SMOLLM2 can name a folder from cut_smollm2.py.")
    lossless.assert_trained_weights_match(trained, "cuda", layers=2, code_path=code_path)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("code_path", PATHS)
def test_steps_with_patches_and_spills_repeat_bit_for_bit(code_path, batch):
    graph = decoder(2048, 6144, 16, 8, 128, layers=2, vocabulary=4001)
    rig = Rig(graph, "cuda", batch, code_path=code_path, lossless=True, edit=lossless.with_misfits)
    rig.assert_matches([100] * batch)
    inputs, checksums = rig.inputs(list(range(batch)), [100] * batch), []
    for _ in range(2000):
        rig.kernel.step(*inputs)
        checksums.append(rig.kernel.logits.view(torch.int32).sum())
    rig.kernel.check()
    assert len(torch.stack(checksums).unique()) == 1


def test_a_model_packs_by_default_and_still_runs_without_room(tmp_path, monkeypatch):
    gpu = [f"gpu.{name}={value}" for name, value in asdict(spec_of(describe(select_device("cuda")))).items()]
    built = adamk.build("+model=llama3.2-1b", "batch.max_context=200", "batch.chains=never", *gpu, out=tmp_path)
    assert built.plan.model.packing == "lossless"
    engine = adamk.load(built, "random", "cuda")
    assert not check_logits(engine).faults

    start = time.perf_counter()
    made = copies.packed_copies(built.artifact.kernels, engine.weights)
    torch.cuda.synchronize()
    size = sum(copy.nbytes for copy in made.values())
    print(f"packing took {time.perf_counter() - start:.2f} s for {size / 1e9:.2f} GB of copies")
    assert size == pytest.approx(built.plan.memory.packed_bytes, rel=1e-3)

    monkeypatch.setattr(copies, "room_for_cache", lambda _: (0, 0))
    plain = adamk.load(built, FrozenWeights(engine.weights), "cuda")
    assert copies.NO_ROOM in plain.notes and not plain.artifact.kernels[0].packed
    assert distance(*(each.teacher_force([5, 9], [7, 42, 3]) for each in (engine, plain))) < 0.04
