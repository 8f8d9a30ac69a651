"""What is captured, against transformers and against facts about the published models."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from adamk.capture import capture
from adamk.errors import InputError
from adamk.graph import CARRIED
from adamk.passes.fuse import fuse
from adamk.spec import ModelSpec
from tests.capture.harness import capture_config, capture_folder, distance, published, run_pass
from tests.graphs import attention_of, decoder
from tests.models import FAMILIES, OTHER_FAMILIES, VARIATIONS, save_tiny, tiny_model

GOLDEN = Path(__file__).with_name("qwen3.mlir")
FLOAT32_NOISE = 1e-5

GRANITE, PHI3, FALCON = (OTHER_FAMILIES[name] for name in ("granite", "phi3", "falcon7b"))
VARIANTS = {
    "falcon-in-turn": FALCON | {"parallel_attn": False, "multi_query": False, "bias": True},
    "falcon-one-norm": OTHER_FAMILIES["falcon40b"] | {"num_ln_in_parallel_attn": 1},
    "one-layer": FAMILIES["mistral"] | {"num_hidden_layers": 1, "num_key_value_heads": 1, "sliding_window": 1},
    "layer-types": FAMILIES["qwen3"] | {
        "num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 6,
        "layer_types": [f"{kind}_attention" for kind in ("full", "full", "sliding", "full", "full")],
    },
}  # fmt: skip
MODELS = FAMILIES | OTHER_FAMILIES | VARIATIONS | VARIANTS


def ops_of(graph, kind):
    return [op for op in (*graph.prologue, *graph.body, *graph.epilogue) if op.kind == kind]


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_at_every_length(name):
    assert distance(capture_config(MODELS[name]).graph, tiny_model(MODELS[name])) < FLOAT32_NOISE


def test_logits_match_transformers_on_real_weights():
    try:
        model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    except OSError:
        pytest.skip("SmolLM2-135M-Instruct cannot be downloaded")
    graph = capture_config(model.config.to_diff_dict()).graph
    assert graph.parameters == 134_515_008
    assert distance(graph, model, length=8) < 10 * FLOAT32_NOISE  # 30 layers, and trained outliers.


def test_the_mlir_is_the_golden_one():
    assert capture_config(FAMILIES["qwen3"]).mlir == GOLDEN.read_text()


def test_a_llama_has_the_ops_that_the_later_passes_are_tested_on():
    def nameless(run):
        places = {op.output: place for place, op in enumerate(run)} | {CARRIED: -1}
        return [(op.kind, [places[it] for it in op.inputs], op.width, op.weights) for op in run]

    found = capture_config(FAMILIES["llama3"]).graph
    wanted = decoder(hidden=64, inner=96, head_dim=16, tied=True)
    for run in ("prologue", "body", "epilogue"):
        assert nameless(getattr(found, run)) == nameless(getattr(wanted, run))
    assert attention_of(found).attrs == attention_of(wanted).attrs


def test_the_targets_dtype_is_all_that_it_changes():
    graph = run_pass(ModelSpec("test", architecture=FAMILIES["qwen3"]), dtype="fp16").graph
    assert graph == replace(capture_config(FAMILIES["qwen3"]).graph, dtype="fp16")


@pytest.mark.parametrize(
    ("name", "windows"),
    [("mistral", (8, 8)), ("qwen2", (0, 0)), ("qwen2-windowed", (0, 0, 0, 4)), ("layer-types", (0, 0, 6, 0, 0))],
)
def test_windows(name, windows):
    assert attention_of(capture_config(MODELS[name]).graph).attrs["windows"] == windows


@pytest.mark.parametrize(("window", "last_equal"), [(7, 7), (9, 8), (0, 8)])
def test_a_window_that_is_off_shows_from_the_first_length_past_it(window, last_equal):
    graph, model = capture_config(FAMILIES["mistral"]).graph, tiny_model(FAMILIES["mistral"])
    wrong = replace(attention_of(graph), attrs={**attention_of(graph).attrs, "windows": (window, window)})
    graph = replace(graph, body=tuple(wrong if op.kind == "attention" else op for op in graph.body))
    assert distance(graph, model, last_equal) < FLOAT32_NOISE
    assert distance(graph, model, last_equal + 1) > 1000 * FLOAT32_NOISE


def test_devstrals_queries_grow_as_transformers_says_up_to_its_longest_context():
    from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

    config = OTHER_FAMILIES["ministral3"]
    rope = config["rope_parameters"] | {"original_max_position_embeddings": 8192, "llama_4_scaling_beta": 0.1}
    (op,) = ops_of(capture_config(config | {"rope_parameters": rope}).graph, "position_scale")
    positions = torch.arange(393216)
    assert op.definition.factors(op, positions).equal(get_llama_4_attn_scale(positions[None], 0.1, 8192).flatten())


def test_constant_multipliers_become_scales():
    graph = capture_config(GRANITE).graph
    assert [op.attrs["factor"] for op in ops_of(graph, "scale")] == [12.0, 0.22, 0.22, 0.125]
    assert attention_of(graph).attrs["scale"] == 0.5


def test_every_spelling_of_rope_gives_one_graph():
    old = FAMILIES["llama3"]
    plain = {key: value for key, value in old.items() if not key.startswith("rope")}
    older = {"type" if key == "rope_type" else key: value for key, value in old["rope_scaling"].items()}
    assert capture_config(old | {"rope_scaling": older}) == capture_config(old)
    assert capture_config(plain | {"rope_parameters": old["rope_scaling"] | {"rope_theta": 500000}}) == capture_config(
        old
    )
    unscaled = capture_config(plain | {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}})
    assert ops_of(unscaled.graph, "rope")[0].attrs["frequencies"][4] == pytest.approx(500000**-0.5)


@pytest.mark.parametrize(
    ("name", "early"),
    [
        ("falcon7b", {"model_type": "RefinedWebModel", "n_head": 5, "multi_query": True}),
        ("falcon40b", {"model_type": "RefinedWeb", "n_head": 6, "n_head_kv": 2}),
        ("falcon40b", {"model_type": "falcon", "n_head": 6, "n_head_kv": 2, "new_decoder_architecture": True}),
    ],
)
def test_falcons_early_spellings_give_the_same_graph(name, early):
    config = MODELS[name]
    kept = {key: config[key] for key in ("vocab_size", "alibi", "bias", "parallel_attn", "layer_norm_epsilon")}
    assert capture_config(kept | early | {"n_layer": 2, "n_embed": config["hidden_size"]}) == capture_config(config)


def test_a_rope_for_each_kind_of_layer_in_either_spelling():
    old = MODELS["gemma3"]
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 200000},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500},
    }
    new = {key: value for key, value in old.items() if not key.startswith("rope")} | {"rope_parameters": ropes}
    assert capture_config(new) == capture_config(old)
    assert [op.attrs["tables"] for op in ops_of(capture_config(old).graph, "rope")] == [(0, 1, 0)] * 2


def test_longrope_has_long_factors_only_where_the_context_reaches_them():
    config = PHI3 | {"original_max_position_embeddings": 12}
    short, long = (capture(config, "bf16", max_context) for max_context in (12, 13))
    assert (short.short_context, long.short_context) == (None, 12)
    assert distance(short, tiny_model(config), 12) == distance(long, tiny_model(config), 12) < FLOAT32_NOISE


def test_longrope_was_first_called_su():
    assert capture_config(PHI3 | {"rope_scaling": PHI3["rope_scaling"] | {"type": "su"}}) == capture_config(PHI3)


def test_an_explicit_head_dim_wins():
    graph = capture_config(FAMILIES["qwen3"]).graph
    assert attention_of(graph).attrs["head_dim"] == 32
    assert [(op.attrs["head_dim"], op.width) for op in ops_of(graph, "rope")] == [(32, 128), (32, 64)]


def test_a_llama_is_untied_unless_it_says_so():
    config = {key: value for key, value in FAMILIES["llama3"].items() if key != "tie_word_embeddings"}
    assert capture_config(config).graph.epilogue[-1].weights[0].name == "lm_head.weight"


@pytest.mark.parametrize(("name", "biases"), [("llama2", 0), ("qwen2", 3), ("llama-biased", 7)])
def test_biases(name, biases):
    assert sum(len(op.weights) == 2 for op in ops_of(capture_config(FAMILIES[name]).graph, "linear")) == biases


@pytest.mark.parametrize(
    ("name", "old", "new", "tensor"),
    [
        ("llama3", '"tie_word_embeddings": true', '"tie_word_embeddings": false', "lm_head.weight"),
        ("llama-biased", '"mlp_bias": true', '"mlp_bias": false', "down_proj.bias"),
    ],
)
def test_a_checkpoint_must_hold_the_graphs_tensors_and_no_others(tmp_path, name, old, new, tensor):
    assert capture_folder(save_tiny(tmp_path, FAMILIES[name])).graph.layers == 2
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=tensor):
        capture_folder(tmp_path)


@pytest.mark.parametrize(
    ("name", "parameters", "window"),
    [
        ("llama-2-7b", 6_738_415_616, 0),
        ("llama-2-13b", 13_015_864_320, 0),
        ("llama-2-70b", 68_976_648_192, 0),
        ("llama-3.1-8b", 8_030_261_248, 0),
        ("llama-3.2-1b", 1_235_814_400, 0),
        ("mistral-7b-v0.1", 7_241_732_096, 4096),
        ("mistral-7b-v0.3", 7_248_023_552, 0),
        ("qwen2.5-0.5b", 494_032_768, 0),
        ("qwen2.5-1.5b", 1_543_714_304, 0),
        ("qwen3-0.6b", 596_049_920, 0),
        ("qwen3-1.7b", 1_720_574_976, 0),
        ("qwen3-8b", 8_190_735_360, 0),
        ("smollm2-135m-instruct", 134_515_008, 0),
        ("tinyllama-1.1b-chat-resaved", 1_100_048_384, 0),
        ("phi-3-mini-4k-instruct", 3_821_079_552, 2047),
        ("falcon-7b-instruct", 6_921_720_704, 0),
        ("falcon-40b", 41_303_293_952, 0),
        ("mistral-7b-gptq-actorder", 7_241_732_096, 4096),
        ("llama-2-7b-awq-transformers5", 6_738_415_616, 0),
        ("qwen3-32b-fp8", 32_762_123_264, 0),
    ],
)
def test_published_models(name, parameters, window):
    graph = capture_config(published(name)).graph
    assert graph.parameters == parameters
    assert attention_of(graph).attrs["windows"] == (window,) * graph.layers


def test_the_published_smollm3_has_a_block_without_rope_in_every_fourth_layer():
    graph = capture_config(published("smollm3-3b")).graph
    assert (graph.parameters, graph.pattern) == (3_075_098_624, (0, 0, 0, 1) * 9)
    assert [sum(op.kind == "rope" for op in block) for block in graph.blocks] == [2, 0]
    assert [stage.blocks for stage in fuse(graph).stages if stage.blocks] == [(1,), (0,)]


def test_the_published_gemma():
    graph = capture_config(published("gemma-2-2b-it")).graph
    assert graph.parameters == 2_614_341_888
    assert attention_of(graph).attrs["windows"] == (4096, 0) * 13
    assert attention_of(graph).attrs["cap"] == 50


def test_importing_the_pass_loads_nothing_slow():
    script = "import sys, adamk.passes.capture; print(*{'torch', 'transformers', 'xdsl'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
