"""What else is installed changes neither the captured graph nor the reference."""

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from adamk.bench.upstream import Upstream
from adamk.passes.capture.steps import capture
from adamk.runtime.weights import random_weights
from tests.models import FAMILIES

LLAMA = FAMILIES["llama2"]


@pytest.fixture
def share_rope(monkeypatch):
    """As transformers 5.5 does where the `kernels` package is installed: one module, which every layer owns."""
    function, initialise = modeling_llama.apply_rotary_pos_emb, modeling_llama.LlamaAttention.__init__

    class Shared(nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    def with_rope(self, *arguments, **keywords):
        initialise(self, *arguments, **keywords)
        self.rotary_fn = modeling_llama.apply_rotary_pos_emb

    def share():
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", Shared())
        monkeypatch.setattr(modeling_llama.LlamaAttention, "__init__", with_rope)

    return share


def test_a_module_that_the_layers_share_changes_nothing(share_rope):
    def results():
        graph = capture(LLAMA, "bf16")
        return graph, Upstream(LLAMA, random_weights(graph, "cpu")).all_logits([range(9)])

    graph, logits = results()
    share_rope()
    shared_graph, shared_logits = results()
    assert shared_graph == graph and torch.equal(shared_logits, logits)
