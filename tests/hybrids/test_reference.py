"""The reference of `adamk verify` takes a hybrid's long text in pieces, and gives what the whole would."""

import sys

import pytest
import torch

from adamk.measure.reference import distance
from adamk.runtime.weights.given import adopt_weights
from adamk.verify import pieces
from adamk.verify.upstream import Upstream
from tests.capture.harness import capture_config
from tests.models import HYBRIDS, tiny_model


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-3", "mamba2"])
def test_neither_attention_nor_a_scan_sees_a_whole_text(family, monkeypatch):
    model, tokens = tiny_model(HYBRIDS[family]), list(range(3, 93))
    code = sys.modules[type(model).__module__]
    with torch.no_grad():
        wanted = model(torch.tensor([tokens, tokens[::-1]]), use_cache=False).logits
    weights = adopt_weights(model.state_dict(), capture_config(HYBRIDS[family]).graph, torch.device("cpu"))
    upstream, passes, scans = Upstream(HYBRIDS[family], weights), [], []
    monkeypatch.setattr(pieces, "_MOST_TOKENS", 40)
    monkeypatch.setattr(pieces, "_SCANNED_TOKENS", 32)
    if pieces.piece_tokens(model.config, len(tokens), True) == len(tokens):
        pytest.skip("this transformers cannot take a recurrent state on by several tokens")
    upstream._model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    if family != "qwen3.5":
        scan = code.mamba2_chunk_scan

        def counted(x, *operands, **options):
            scans.append(len(x) * max(x.shape[1], options["chunk_size"]))
            return scan(x, *operands, **options)

        monkeypatch.setattr(code, "mamba2_chunk_scan", counted)
    assert distance(upstream.logits_at(tokens, [0, 39, 40, 89], True), wanted[0, [0, 39, 40, 89]]) < 1e-5
    assert passes == [40, 40, 10]
    assert distance(upstream.all_logits([tokens, tokens[::-1]]), wanted) < 1e-5
    assert family == "qwen3.5" or max(scans) == 32
