"""Prefill's ways through latent attention, on the emulator."""

import pytest

from adamk.runtime.device import library
from adamk.scheduling import prefill_routes
from tests.serving.helper_cases import PREFILLS
from tests.serving.helper_rig import (
    assert_cudnn_takes_expanded_latents,
    assert_long_rows_expand_their_latents,
    helpers_for,
)

GRAPH = PREFILLS["latent attention"][0]


@pytest.fixture(scope="module")
def helpers():
    return helpers_for(GRAPH, "cpu")


def test_long_rows_expand_their_latents(helpers, monkeypatch):
    assert_long_rows_expand_their_latents(GRAPH, "cpu", helpers, monkeypatch)


def test_cudnn_takes_expanded_latents(helpers, monkeypatch):
    monkeypatch.setattr(prefill_routes, "CUDNN_QUERIES", 8)
    monkeypatch.setattr(prefill_routes, "EXPANDING_TOKENS", 4)
    monkeypatch.setattr(library, "has_cudnn", lambda device: True)
    assert_cudnn_takes_expanded_latents(GRAPH, "cpu", helpers, monkeypatch, 8)
