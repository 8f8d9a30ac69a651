"""Losslessly packed weights on the emulator. tests/kernels/cases.py has the other shapes."""

import pytest

from tests.kernels import lossless


def test_every_weight_reaches_the_tensor_cores_as_it_was():
    lossless.assert_every_weight_counts("cpu")


def test_trained_weights_need_patches_but_no_spill():
    try:
        trained = lossless.smollm2()
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")
    lossless.assert_trained_weights_match(trained, "cpu")
