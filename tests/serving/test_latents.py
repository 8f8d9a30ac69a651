"""Prefill's two ways through latent attention, on the emulator."""

from tests.serving.helper_cases import PREFILLS
from tests.serving.helper_rig import assert_long_rows_expand_their_latents, helpers_for


def test_long_rows_expand_their_latents(monkeypatch):
    graph = PREFILLS["latent attention"][0]
    assert_long_rows_expand_their_latents(graph, "cpu", helpers_for(graph, "cpu"), monkeypatch)
