"""Losslessly packed weights on the emulator, and in random kernels. tests/kernels/cases.py has the other shapes."""

from contextlib import suppress

import pytest

from adamk.errors import DoesNotFitError, InputError
from tests.graphs import decoder, mixture
from tests.kernels import lossless
from tests.kernels.rig import Rig
from tests.kernels.test_random import DRAWS, assert_random_kernel_matches, draw_options, draw_shape, seeds


def test_every_weight_reaches_the_tensor_cores_as_it_was():
    lossless.assert_every_weight_counts("cpu")


def test_trained_weights_need_patches_but_no_spill():
    try:
        trained = lossless.smollm2()
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")
    lossless.assert_trained_weights_match(trained, "cpu")


def draw(random, device, code_path, sm_counts, scale, packs):
    """With `packs`, a mixture."""
    for _ in range(DRAWS):
        shape, options = draw_shape(random, 40, scale), draw_options(random, 40, sm_counts)
        unit = 64 if options.get("direct") else 8
        shape |= {"dtype": "bf16", "tied": False, "hidden": -(-shape["hidden"] // unit) * unit}
        shape["inner"] = 256 * random.randint(1, 3) if packs else -(-shape["inner"] // unit) * unit
        graph = mixture(decoder(**shape), experts=3) if packs else decoder(**shape)
        print(shape, packs, code_path, options)
        with suppress(InputError, DoesNotFitError):
            return Rig(graph, device, code_path=code_path, lossless=True, edit=lossless.with_misfits, **options)
    pytest.fail(f"the passes refused {DRAWS} draws in a row")


@pytest.mark.parametrize("seed", seeds(1))
def test_a_random_kernel_matches_float32_on_the_emulator(seed):
    assert_random_kernel_matches(seed, "cpu", (1, 2, 3, 5, 7), scale=1, draw=draw)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(12))
def test_a_random_kernel_matches_float32_on_a_gpu(seed):
    assert_random_kernel_matches(seed, "cuda", (None, None, None, 7, 19), scale=3, draw=draw)
