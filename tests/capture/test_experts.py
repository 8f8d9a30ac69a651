"""Mixtures of experts: their logits, their configs' spellings, and the kinds that are refused."""

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers.models.mixtral import modeling_mixtral

from adamk.capture import capture
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.errors import CheckError, InputError
from adamk.graph import cost
from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import adopt_weights
from adamk.scheduling.rows import Row
from adamk.verify.logits import check_logits
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.graphs import attention_of
from tests.loading import load_weights
from tests.models import DENSE_FIRST, GEMMA_MOE, GLM_FLASH, GLM_MOE, MIXTURES, OTHER_FAMILIES, save_tiny, tiny_model
from tests.runtime.samples import write_artifact

MIXTRAL, QWEN = MIXTURES["mixtral"], MIXTURES["qwen3-moe"]
GRANITE = OTHER_FAMILIES["granite"] | {
    "model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"], "num_local_experts": 6,
    "num_experts_per_tok": 2,
}  # fmt: skip
OLD_GRANITE = Version(transformers.__version__) < Version("5.13")
needs_new_granite = pytest.mark.skipif(OLD_GRANITE, reason="this version of transformers cannot trace Granite MoE")
CONFIGS = MIXTURES | {
    "the softmax of the top": pytest.param(GRANITE, marks=needs_new_granite),
    "a shared expert": pytest.param(
        GRANITE | {"model_type": "granitemoeshared", "architectures": None, "shared_intermediate_size": 32},
        marks=needs_new_granite,
    ),
    "a gated shared expert": QWEN | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32},
    "a dense first layer": DENSE_FIRST,
    "the sigmoid router": GLM_MOE,
    "latent attention": GLM_FLASH,
    "latent attention with queries from one matrix": GLM_FLASH | {"q_lora_rank": None, "attention_bias": True},
    "a gain for each expert, and an MLP beside them": GEMMA_MOE,
    "weights that do not add up to 1": QWEN | {"norm_topk_prob": False, "num_experts_per_tok": 1},
}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_prefill_and_decoding_give_transformers_logits(config):
    graph, model = capture_config(config).graph, tiny_model(config)
    assert graph.parameters == model.num_parameters()
    tokens = torch.randint(graph.vocabulary, (30,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = model(tokens[None], use_cache=False).logits[0, 19:]
    weights = adopt_weights(model.state_dict(), graph, torch.device("cpu"))
    interpreter = Interpreter(graph, weights, PagedCache(graph, 2, 16, "cpu", torch.float32))
    rows = [Row(tokens[:20].tolist(), 0, [1, 0]), *(Row([int(tokens[at])], at, [1, 0]) for at in range(20, 30))]
    found = torch.cat([interpreter.forward([row]) for row in rows])
    assert ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 1e-5


@pytest.mark.skipif(not OLD_GRANITE, reason="needs an older transformers, as .ci/lowest has")
def test_granite_asks_for_a_newer_transformers():
    with pytest.raises(InputError, match=r"cannot trace it; install 5\.13 or later"):
        capture_config(GRANITE)


@needs_new_granite
def test_granites_names_load(tmp_path):
    graph, model = capture_config(GRANITE).graph, tiny_model(GRANITE)
    loaded = load_weights(save_tiny(tmp_path, GRANITE, dtype=torch.float32), graph, "cpu", torch.float32)
    assert b"block_sparse_moe.input_linear.weight" in (tmp_path / "model.safetensors").read_bytes()
    for name, tensor in adopt_weights(model.state_dict(), graph, torch.device("cpu")).items():
        assert torch.equal(loaded[name], tensor), name


def test_a_routers_bias_stays_in_float32_and_verify_follows_it(tmp_path):
    graph, model = capture_config(GLM_MOE).graph, tiny_model(GLM_MOE)
    model.save_pretrained(tmp_path / "model")
    file = tmp_path / "model" / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.3.{it}.weight": torch.ones(4) for it in ("eh_proj", "enorm")}, file)
    engine = load(write_artifact(tmp_path, read(file.parent), graph, max_context=24), device="cpu")
    bias = "model.layers.2.mlp.gate.e_score_correction_bias"
    assert torch.equal(engine.weights[bias], model.get_buffer(bias))
    assert not check_logits(engine).faults
    engine.weights = {**engine.weights, bias: engine.weights[bias].flip(0)}
    with pytest.raises(CheckError, match=r"In layer 2.*no near-tie"):
        check_logits(engine)


def test_active_weights_are_counted_apart():
    graph = capture_config(QWEN).graph
    expert = 3 * 128 * 128
    idle, table = 2 * (12 - 3) * expert, 203 * 128
    assert cost.active_parameters(graph) == graph.parameters - idle
    assert cost.weight_bytes(graph) == 2 * graph.parameters
    assert cost.active_bytes(graph) == 2 * (graph.parameters - idle - table + 128)
    # Rows may all choose alike, so a larger batch need read no more experts.
    assert cost.step_bytes(graph, 4, 0) == cost.active_bytes(graph) + 2 * 3 * 128
    assert cost.step_bytes(graph, 1, 0, experts=12) == cost.active_bytes(graph) + 2 * idle
    assert [cost.expected_experts(graph, tokens) for tokens in (1, 2, 1000)] == pytest.approx([3, 5.25, 12])
    attention, router = 128 * (128 + 64 + 64 + 128), 12 * 128
    assert cost.prefill_flops(graph, 1) == 2 * (2 * (attention + router + 3 * expert) + 4 * attention_of(graph).width)


def test_every_spelling_is_one_model():
    resaved = without(QWEN, "num_experts") | {"num_local_experts": 12.0, "output_router_logits": True}
    assert canonical_config(resaved, "resaved") == canonical_config(QWEN, "published")
    tuned = canonical_config(MIXTRAL | {"router_aux_loss_coef": 0.5, "router_jitter_noise": 0.1}, "tuned")
    require_same_model(canonical_config(MIXTRAL, "built"), tuned, "tuned")


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 2}, {"norm_topk_prob": False}])
def test_other_routing_is_another_model(change):
    built, found = (canonical_config(config, "config.json") for config in (QWEN, QWEN | change))
    with pytest.raises(InputError, match=next(iter(change))):
        require_same_model(built, found, "config.json")


REFUSED = {
    "'num_experts' is 12 but 'num_local_experts' is 8": QWEN | {"num_local_experts": 8},
    "'num_experts_per_tok' is 5, but there are only 4": MIXTRAL | {"num_experts_per_tok": 5},
    "'num_experts_per_tok' is 0": MIXTRAL | {"num_experts_per_tok": 0},
    "'norm_topk_prob' is \"false\"": QWEN | {"norm_topk_prob": "false"},
    "has no 'num_local_experts'": without(MIXTRAL, "num_local_experts"),
    "has no 'moe_intermediate_size'": without(QWEN, "moe_intermediate_size"),
    "a router that is neither": MIXTRAL | {"model_type": "phimoe"},
    "with one top-k": GLM_MOE | {"n_group": 2, "topk_group": 1},
}


@pytest.mark.parametrize(("message", "config"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_the_cause(message, config):
    with pytest.raises(InputError, match=message):
        capture_config(config)


def _routed(change):
    def forward(self, x):
        scores = torch.nn.functional.linear(x, self.weight)
        return scores, *change(scores.softmax(-1), self.top_k)

    return modeling_mixtral.MixtralTopKRouter, "forward", forward


def _interleaved(self, both):
    return self.act_fn(both[:, 0::2]) * both[:, 1::2]


NEAR_MISSES = {
    "the lowest": _routed(lambda shares, top: shares.topk(top, largest=False)),
    "scaled weights": _routed(lambda shares, top: (2 * (it := shares.topk(top)).values, it.indices)),
    "weights of others": _routed(lambda shares, top: (shares.topk(top).values, (-shares).topk(top).indices)),
    "interleaved gate and up": (modeling_mixtral.MixtralExperts, "_apply_gate", _interleaved),
}


@pytest.mark.parametrize("patch", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_only_looks_like_a_mixture_is_refused(patch, monkeypatch):
    monkeypatch.setattr(*patch)
    with pytest.raises(InputError, match="no op matches"):
        capture(MIXTRAL | {"num_hidden_layers": 1}, "bf16")
