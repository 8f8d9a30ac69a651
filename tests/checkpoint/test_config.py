import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.checkpoint import open_checkpoint
from adamk.checkpoint.compare import require_same_model
from adamk.errors import InputError
from adamk.spec import ModelSpec
from tests.checkpoint.samples import CONFIG, read, write_checkpoint, write_json

REAL = Path(__file__).parents[3] / "shared" / "configs"
REFUSED = {"qwen3-8b-eagle3": "draft model", "qwen3-8b-dflash": "draft model"}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def preset(dtype=None, **changes):
    return open_checkpoint(ModelSpec("tiny", "some-owner/tiny", dtype=dtype, architecture=CONFIG | changes))


def test_a_preset_needs_neither_folder_nor_hub():
    checkpoint = preset(eos_token_id=2)
    assert (checkpoint.hub_id, checkpoint.folder, checkpoint.weight_files()) == ("some-owner/tiny", None, {})
    assert (checkpoint.dtype, checkpoint.max_positions, checkpoint.end_tokens) == ("bf16", 256, (2,))


def test_reading_a_folder_imports_no_heavy_package(tmp_path):
    code = (
        "import sys; from adamk.checkpoint import open_checkpoint; from adamk.spec import ModelSpec;"
        "open_checkpoint(ModelSpec('tiny', sys.argv[1])).weight_files();"
        "print(sorted({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, write_checkpoint(tmp_path)]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "[]\n"


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500000, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"type": "llama3", "factor": 8}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"type": "llama3", "rope_type": "llama3"}},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500000}, "rope_scaling": None},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500000}, "rope_theta": 5e5},
    ],
)
def test_every_spelling_of_rope_gives_one_config_that_transformers_reads(spelling):
    from transformers import AutoConfig

    config = preset(**spelling).config
    rope = LLAMA3 | {"rope_type": "llama3", "rope_theta": 500000.0}
    assert json.dumps(config) == json.dumps(preset(rope_parameters=rope).config)
    assert AutoConfig.for_model(**config).rope_parameters == rope


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}}, "'rope_theta' is 10000.0 but 'rope_parameters"),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn"}}, "'rope_scaling.type' is \"linear\" but"),
        ({"rope_scaling": {"type": "linear"}, "rope_parameters": {"rope_type": "default"}}, "the same setting"),
        ({"rope_scaling": {"factor": 2}}, "no 'rope_type'"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "'rope_scaling.factor' is \"2\""),
        ({"rope_scaling": "yarn"}, "'rope_scaling' is \"yarn\". It must be an object"),
        ({"hidden_size": "128"}, "'hidden_size' is \"128\". It must be a whole number"),
        ({"hidden_size": None}, "'hidden_size' is null"),
        ({"num_hidden_layers": 0}, "'num_hidden_layers' is 0"),
        ({"num_hidden_layers": True}, "'num_hidden_layers' is true"),
        ({"vocab_size": 1.5}, "'vocab_size' is 1.5"),
        ({"rms_norm_eps": float("nan")}, "'rms_norm_eps' is NaN"),
        ({"tie_word_embeddings": "false"}, "It must be true or false"),
        ({"num_key_value_heads": 3}, r"\(4\) must be a multiple of 'num_key_value_heads' \(3\)"),
        ({"eos_token_id": "</s>"}, "'eos_token_id' is \"</s>\""),
        ({"torch_dtype": "int8"}, "'torch_dtype' is \"int8\""),
        ({"quantization_config": {"quant_method": "hqq", "bits": 4}}, r"quantised \(hqq\)"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(tmp_path, changes, message):
    write_json(tmp_path / "config.json", CONFIG | changes)
    with pytest.raises(InputError, match=f"{tmp_path}/config.json.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("config", "sign"),
    [
        (CONFIG | {"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        (CONFIG | {"architectures": ["EagleLlamaForCausalLM"]}, "EagleLlamaForCausalLM"),
        (CONFIG | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32}, "draft_vocab_size"),
        (CONFIG | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}, "DFlashDraftModel"),
        (CONFIG | {"dflash_config": {"mask_token_id": 5}}, "dflash_config"),
        ({"model_type": "mlp_speculator"}, "mlp_speculator"),
        ({"model_type": "qwen3_next_mtp"}, "qwen3_next_mtp"),
        ({"medusa_num_heads": 2, "medusa_num_layers": 1}, "medusa_num_heads"),
        ({"speculators_model_type": "eagle3", "transformer_layer_config": CONFIG}, "speculators_model_type"),
    ],
)
def test_a_draft_is_not_a_model(tmp_path, config, sign):
    write_json(tmp_path / "config.json", config)
    with pytest.raises(InputError, match=f"config.json describes a draft model.*{sign}.*cannot run alone"):
        read(tmp_path)


def test_a_model_that_only_mentions_drafts_is_no_draft():
    assert preset(_name_or_path="runs/eagle", mtp_num_hidden_layers=1, eagle_config=None).dtype == "bf16"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode(encoding))
    assert read(tmp_path).config == preset().config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model_type": "llama", "vocab_size": 1, "vocab_size": 2}', "'vocab_size' is given twice, as 1 and as 2"),
        (b'{"model_type": "llama",\n "vocab_size": 1 "x": 2}', "not valid JSON.*line 2"),
        (b"", "not valid JSON"),
        (b"[]", "one JSON object"),
        (b'{"name": "\xe9"}', "UTF-8"),
        (b"{}", "no 'model_type'"),
        (b'{"model_type": "llama", "hiden_size": 64}', "no 'hidden_size'"),
        (b"// my model\n{}", "before '// my model'"),
    ],
)
def test_a_file_that_is_no_config_is_explained(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        read(tmp_path)


def test_how_a_file_was_saved_leaves_the_config_alone():
    history = {"_name_or_path": "/home/ada/run", "transformers_version": "4.40.1", "use_cache": False}
    assert preset(**history, torch_dtype=None, dtype=None, hidden_size=128.0).config == preset().config


def test_token_ids_written_with_a_point_are_ids():
    config = preset(bos_token_id=1.0, eos_token_id=[2.0, 3]).config
    assert json.dumps([config["bos_token_id"], config["eos_token_id"]]) == "[1, [2, 3]]"


def test_nothing_that_loads_code_reaches_transformers():
    checkpoint = preset(auto_map={"AutoConfig": "custom.Config"}, attn_implementation="some-owner/kernel")
    assert checkpoint.config == preset().config
    assert "never runs" in checkpoint.notes[0]


@pytest.mark.parametrize(
    ("keys", "wanted", "dtype", "note"),
    [
        ({"torch_dtype": "float16"}, None, "fp16", None),
        ({"dtype": "float16"}, None, "fp16", None),
        ({"dtype": "float16", "torch_dtype": "bfloat16"}, None, "fp16", None),
        ({"dtype": "float32"}, None, "bf16", "float32 and runs in bf16"),
        ({}, None, "bf16", "names no dtype"),
        ({"dtype": "bfloat16"}, "fp16", "fp16", "65,504"),
    ],
)
def test_the_dtype_comes_from_either_key(keys, wanted, dtype, note):
    architecture = {key: value for key, value in CONFIG.items() if key != "torch_dtype"} | keys
    checkpoint = open_checkpoint(ModelSpec("tiny", dtype=wanted, architecture=architecture))
    assert checkpoint.dtype == dtype
    assert note in checkpoint.notes[0] if note else not checkpoint.notes


def test_end_tokens_come_from_both_files(tmp_path):
    write_json(tmp_path / "config.json", CONFIG | {"eos_token_id": 0})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [9, 7, -1]})
    assert read(tmp_path).end_tokens == (0, 7, 9)


def test_yarn_stretches_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert preset(rope_scaling=yarn).max_positions == 1024
    assert preset(rope_scaling=LLAMA3 | {"type": "llama3"}).max_positions == 256


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "yarn", "8"]) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor", "x"]), inner),
    max_leaves=4,
)
_KEYS = [*CONFIG, "dtype", "rope_theta", "rope_scaling", "rope_parameters", "eos_token_id", "quantization_config"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(st.sampled_from(_KEYS), _JSON, max_size=2))
def test_any_value_is_refused_or_gives_a_config_that_is_its_own_canonical_form(changes):
    try:
        checkpoint = open_checkpoint(ModelSpec("tiny", architecture=CONFIG | changes))
    except InputError:
        return
    again = open_checkpoint(ModelSpec("tiny", architecture=checkpoint.config))
    assert json.dumps(again.config) == json.dumps(checkpoint.config)
    assert checkpoint.max_positions > 0


@pytest.mark.skipif(not REAL.is_dir(), reason="the collection of public configs is not beside the checkout")
def test_transformers_reads_public_configs_as_it_reads_their_canonical_form():
    from transformers import AutoConfig

    compared = 0
    for path in REAL.glob("*/config.json"):
        if path.parent.name in REFUSED:
            with pytest.raises(InputError, match=REFUSED[path.parent.name]):
                read(path.parent)
            continue
        whole = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        theirs = whole.get_text_config().to_dict()
        if whole.get_text_config() is not whole:
            theirs |= {"multimodal_type": whole.model_type, "architectures": whole.architectures}
        ours = AutoConfig.for_model(**read(path.parent).config).to_dict()
        if "rope_theta" in theirs:  # A family without rope leaves the setting as it was spelled.
            theirs["rope_parameters"] = {"rope_theta": theirs["rope_theta"], "rope_type": "default"}
        (theirs.get("rope_parameters") or {}).pop("type", None)  # It stays beside its new spelling, `rope_type`.
        for key in ours.keys() - {"_name_or_path", "dtype", "use_cache", "quantization_config"}:
            assert ours[key] == theirs[key], (path, key)
        compared += 1
    assert compared


YARN = {"type": "yarn", "factor": None, "original_max_position_embeddings": 128}
"""Its factor follows from the model's context."""


def test_two_configs_are_the_same_model_when_they_give_the_same_graph():
    harmless = {"eos_token_id": 5, "my_run": "7", "hidden_act": "swish", "max_position_embeddings": 1024}
    found = preset(rope_theta=10000, attention_bias=False, head_dim=32, **harmless).config
    require_same_model(preset().config, found, "config.json")


@pytest.mark.parametrize(
    ("built", "found", "message"),
    [
        ({}, {"rope_theta": 1e6}, "'rope_parameters' is .*1000000"),
        ({}, {"rms_norm_eps": 1e-6}, "'rms_norm_eps' is 1e-06, not 1e-05"),
        ({}, {"tie_word_embeddings": True}, "'tie_word_embeddings' is true, not false"),
        ({}, {"hidden_act": "mish"}, "'hidden_act' is \"mish\""),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN, "max_position_embeddings": 1024}, "'max_position_embeddings'"),
        ({}, {"model_type": "mistral"}, "'model_type' is \"mistral\""),
        (
            {"model_type": "qwen2"},
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
            "'use_sliding_window' is true",
        ),
    ],
)
def test_other_maths_under_the_same_shapes_is_named(built, found, message):
    with pytest.raises(InputError, match=message):
        require_same_model(preset(**built).config, preset(**found).config, "config.json")
