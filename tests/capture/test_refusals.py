"""A model that the ops cannot express is refused by name."""

import json

import pytest
import torch
from transformers.models.llama import modeling_llama

from adamk.capture import capture_model
from adamk.capture.frequencies import ropes_of
from adamk.capture.model import Model, Unsupported, build_model, parse_config
from adamk.errors import InputError
from tests.capture.harness import capture_config, capture_folder, distance, published
from tests.models import FAMILIES, OTHER_FAMILIES, tiny_model

LLAMA = FAMILIES["llama2"] | {"num_key_value_heads": 2, "pad_token_id": 0}


@pytest.mark.parametrize(("name", "lines"), [("mamba-2.8b", [r"\(MambaMixer\): .*softplus", "conv1d"])])
def test_published_models_get_a_list_of_their_missing_ops(name, lines):
    with pytest.raises(InputError) as refusal:
        capture_config(published(name))
    for line in lines:
        refusal.match(line)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 7, "long_factor": [2.0] * 8, "factor": 2.0}
CONFIGS = {
    "rope_type 'dynamic'": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "cannot build it from this config in LlamaRotaryEmbedding": {"rope_scaling": LONGROPE},
    "rope_type 'newest'": {"rope_scaling": {"rope_type": "newest"}},
    "low_freq_factor": {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
    "partial_rotary_factor is 0.5": {"partial_rotary_factor": 0.5},
    "rope_interleaved is set": {"rope_interleaved": True},
    r"layers.\*.mlp.act_fn \(ReLU\): relu": {"hidden_act": "relu"},
    "newact": {"hidden_act": "newact"},
    "neither causal nor a sliding window": {"is_causal": False},
    "cache keeps 4 positions but its mask shows all": {"sliding_window": 4},
    r"\(Conv1D\): addmm": {"model_type": "gpt2"},
    "a rope for each type of layer": {"model_type": "olmo3", "rope_theta": 300.0},
    "does not know this type": {"model_type": "homemade"},
    "no causal language model": {"model_type": "vit"},
    "transformers rejects this config": {"model_type": "musicgen"},
    "num_hidden_layers is 32000": {"num_hidden_layers": 32000},
    "pad_token_id is 32000": {"pad_token_id": 32000},
    "hidden size": {"hidden_size": 66},
}  # fmt: skip


@pytest.mark.parametrize("message", CONFIGS)
def test_a_config_that_changes_the_maths(message):
    with pytest.raises(InputError, match=message):
        capture_config(LLAMA | CONFIGS[message])


@pytest.mark.parametrize(
    "name",
    ["LlamaForSequenceClassification", "LlamaForRewardModeling", "LlamaForCausalLMWithValueHead", "LlamaModel"],
)
def test_a_model_with_another_head_or_none(name):
    with pytest.raises(InputError, match=f'names {name}, which is not a causal language model.*"LlamaForCausalLM"'):
        capture_config(LLAMA | {"architectures": [name]})


@pytest.mark.parametrize("names", [["LLaMAForCausalLM"], ["FSDPLlamaForCausalLM"], [], None])
def test_other_spellings_of_a_causal_model_are_not_refused(names):
    assert capture_config(LLAMA | {"architectures": names}).graph == capture_config(LLAMA).graph


def test_a_refusal_lists_every_obstacle(tmp_path):
    changes = {
        "rope_scaling": {"type": "dynamic", "factor": 2.0}, "hidden_act": "relu", "head_dim": 24,
        "architectures": ["LlamaForSequenceClassification"], "quantization_config": {"quant_method": "hqq"},
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
    with pytest.raises(InputError, match="there are 5 obstacles") as refusal:
        capture_folder(tmp_path)
    for obstacle in ("(hqq)", "rope_type 'dynamic'", "not a causal language model", "(ReLU): relu", "head_dim is 24"):
        assert obstacle in str(refusal.value)


def test_alibi():
    with pytest.raises(InputError, match="cannot be compiled"):
        capture_config(OTHER_FAMILIES["falcon7b"] | {"alibi": True})


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": "custom", "auto_map": classes}))
    with pytest.raises(InputError, match="never run"):
        capture_folder(tmp_path)
    assert not (tmp_path / "ran").exists()


# Each of these changes the model's code and leaves its config alone, so only the dataflow can show it.


def write_through_a_view(model, patch):
    def hook(module, args, result):
        result[..., :3].zero_()

    model.layers[2].mlp.register_forward_hook(hook)


def add_in_place_under_a_view(model, patch):
    def hook(module, args, result):
        view = result.view(1, 1, -1)
        result += args[0]
        return view

    model.layers[2].mlp.register_forward_hook(hook)


def rescale_one_layer(model, patch):
    model.layers[2].self_attn.scaling = 0.3


def share_a_weight(model, patch):
    model.layers[2].mlp.up_proj.weight = model.layers[1].mlp.up_proj.weight


def read_another_layers_cache(model, patch):
    model.layers[2].self_attn.layer_idx = 1


def add_an_earlier_layers_result(model, patch):
    kept = []
    model.layers[1].register_forward_hook(lambda module, args, result: kept.append(result))
    model.norm.register_forward_pre_hook(lambda module, args: args[0] + kept[-1])


def run_layers_twice(model, patch):
    model.layers[2] = model.layers[1]


def shift_the_positions(model, patch):
    forward = model.rotary_emb.forward
    model.rotary_emb.forward = lambda x, position_ids: forward(x, position_ids + 1)


def nudge_the_slowest_frequency(model, patch):
    forward = model.rotary_emb.forward

    def nudged(x, position_ids):
        cos, sin = forward(x, position_ids)
        return cos, sin * (1 + 1e-3 * (torch.arange(16, device=x.device) % 8 == 7))

    model.rotary_emb.forward = nudged


def turn_the_other_way(model, patch):
    patch.setattr(modeling_llama, "rotate_half", lambda x: torch.cat((x[..., 8:], -x[..., :8]), -1))


def deal_kv_heads_in_turn(model, patch):
    patch.setattr(modeling_llama, "repeat_kv", lambda x, times: x.repeat(1, times, 1, 1))


def mask_by_chunks(model, patch):
    def mask(**arguments):
        cache = arguments.get("cache", arguments.get("past_key_values"))
        slots, first = cache.get_mask_sizes()
        keys, position = torch.arange(slots, device="meta") + first, cache.get_seq_length()
        seen = (keys <= position) & (keys // 8 == position // 8)
        return torch.where(seen.view(1, 1, 1, slots), torch.zeros((), device="meta"), -3e38)

    patch.setattr(modeling_llama, "create_causal_mask", mask)


def reorder_columns(model, patch):
    model.norm.register_forward_hook(lambda module, args, x: x.view(1, 1, 8, 8).transpose(2, 3).reshape(1, 1, 64))


def round_to_integers(model, patch):
    model.norm.register_forward_hook(lambda module, args, x: x.to(torch.int8).to(x.dtype))


def weigh_the_residual(model, patch):
    model.norm.register_forward_hook(lambda module, args, x: torch.add(x, args[0], alpha=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (write_through_a_view, r"mlp \(LlamaMLP\): zero_"),
        (add_in_place_under_a_view, r"mlp \(LlamaMLP\): add_"),
        (read_another_layers_cache, r"\(LlamaAttention\): matmul"),
        (add_an_earlier_layers_result, "more than one value passes into the ops after the layers"),
        (run_layers_twice, "does not simply take the result of the layer before it"),
        (shift_the_positions, "angles that rope_parameters does not describe"),
        (nudge_the_slowest_frequency, "angles that rope_parameters does not describe"),
        (turn_the_other_way, r"layers.\*.self_attn.*: rope with angles"),
        (deal_kv_heads_in_turn, r"\(LlamaAttention\): matmul"),
        (mask_by_chunks, "neither causal nor a sliding window"),
        (reorder_columns, r"model.norm \(LlamaRMSNorm\): transpose"),
        (round_to_integers, r"model.norm \(LlamaRMSNorm\): to"),
        (weigh_the_residual, r"model.norm \(LlamaRMSNorm\): add"),
    ],
)
def test_code_that_changes_the_maths(monkeypatch, change, message):
    module = build_model(parse_config(LLAMA | {"num_hidden_layers": 4})).module
    change(module.model, monkeypatch)
    with pytest.raises(Unsupported, match=message):
        capture_model(Model.of(module), ropes_of(module.config, 64), "bf16")


@pytest.mark.parametrize("change", [rescale_one_layer, share_a_weight])
def test_a_layer_that_differs_is_a_block_of_its_own(monkeypatch, change):
    config = LLAMA | {"num_hidden_layers": 4}
    empty, real = build_model(parse_config(config)).module, tiny_model(config)
    for module in (empty, real):
        change(module.model, monkeypatch)
    graph = capture_model(Model.of(empty), ropes_of(empty.config, 64), "bf16")
    assert graph.pattern == (0, 0, 1, 0) and distance(graph, real) < 1e-4


def test_other_spellings_of_the_same_maths_give_the_same_graph(monkeypatch):
    def gated(self, x):
        up = self.up_proj(x)
        return self.down_proj(up * self.act_fn(self.gate_proj(x).float()).contiguous())

    wanted = capture_config(LLAMA).graph
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", gated)
    monkeypatch.setattr(modeling_llama, "repeat_kv", lambda x, times: x.repeat_interleave(times, dim=1))
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.cat((-x.chunk(2, -1)[1], x[..., :8]), -1))
    module = build_model(parse_config(LLAMA)).module
    module.model.norm = torch.nn.RMSNorm(64, eps=1e-5, device="meta")
    assert capture_model(Model.of(module), ropes_of(module.config, 64), "bf16") == wanted
