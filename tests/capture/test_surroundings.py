"""What else is installed or set changes neither the captured graph nor the reference."""

import pytest
import torch
from torch import nn
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama

from adamk.capture import capture
from adamk.capture.model import build_model, parse_config
from adamk.runtime.weights.given import random_weights
from adamk.verify.upstream import Upstream
from tests.models import FAMILIES, HYBRIDS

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


def test_a_model_that_asks_for_a_kernel_gets_none(monkeypatch):
    """As Mamba's layers do in transformers 5.5, when they are made."""
    initialise, kernels = modeling_llama.LlamaMLP.__init__, []

    def asking(self, config):
        initialise(self, config)
        kernels.append(hub_kernels.lazy_load_kernel(name, {}))

    name = next(iter(hub_kernels._HUB_KERNEL_MAPPING))
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda *_, **__: "code from the hub")
    monkeypatch.setattr(modeling_llama.LlamaMLP, "__init__", asking)
    build_model(parse_config(LLAMA))
    assert set(kernels) == {None}


@pytest.mark.parametrize("config", [LLAMA, HYBRIDS["qwen3.5"], HYBRIDS["nemotron-3"]], ids=lambda it: it["model_type"])
def test_the_default_type_changes_nothing(config):
    """An engine sets its own while it loads a model, which is when a plugin compares the configs."""
    graph = capture(config, "bf16")
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert capture(config, "bf16") == graph
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
