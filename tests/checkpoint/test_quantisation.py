"""Quantisation settings, with no weights: where they are found, what they mean, and what is refused."""

import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.checkpoint import open_checkpoint
from adamk.checkpoint.config import config_file
from adamk.config import load_deployment
from adamk.errors import InputError
from adamk.graph.quantised import linears, unquantised
from adamk.ir.opgraph import OpGraph
from adamk.spec import ModelSpec
from tests.checkpoint.samples import CONFIG, GRAPH, TIED, read, tensors, write_checkpoint, write_json
from tests.checkpoint.test_config import REAL
from tests.graphs import decoder

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
W4, W8, F8 = "int4/g128/sym/fp16", "int8/g128/sym/fp16", "fp8/g128/sym/fp32"


def compressed(*groups, **others):
    named = {f"group_{number}": {"targets": ["Linear"]} | group for number, group in enumerate(groups)}
    defaults = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    return defaults | {"config_groups": named} | others


def weights(**changes):
    return {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64} | changes}


def preset(quantisation):
    return open_checkpoint(ModelSpec("tiny", architecture=CONFIG | {"quantization_config": quantisation}))


def formats(checkpoint, graph=GRAPH):
    """The commonest format, and the modules that differ from it, by such names as `1.q_proj`."""
    graph = checkpoint.quantised(graph)
    assert OpGraph.from_graph(graph).graph == graph
    found = {
        ("" if layer is None else f"{layer}.") + name.split(".")[-2]: str(weight.format_in(layer or 0))
        for name, weight, layer in linears(graph)
    }
    ((usual, _),) = Counter(found.values()).most_common(1)
    return usual, {name: form for name, form in found.items() if form != usual and (name, form) != ("lm_head", "None")}


def both(module, form):
    return {f"{layer}.{module}": form for layer in (0, 1)}


@pytest.mark.parametrize(
    ("in_config", "file", "beside", "form"),
    [
        ({"quantization_config": GPTQ}, None, None, "int4/g64/sym/fp16"),
        ({}, "quantize_config.json", {"bits": 8, "group_size": -1, "desc_act": True}, "int8/row/sym/fp16"),
        ({}, "quantize_config.json", {"method": "awq", "bits": 4, "format": "gemm"}, "int4/g128/asym/fp16"),
        ({}, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "int4/g32/asym/fp16"),
        ({"quantization_config": AWQ}, "quant_config.json", {"w_bit": 4, "version": "gemm"}, "int4/g64/asym/fp16"),
        (
            {"quantization_config": {"bits": 4, "desc_act": False}},
            "quantize_config.json",
            {"sym": False},
            W4.replace("sym", "asym"),
        ),
        ({"compression_config": compressed(weights(), quant_method=None)}, None, None, "int4/g64/sym/bf16"),
    ],
)
def test_settings_are_found_wherever_their_tool_wrote_them(tmp_path, in_config, file, beside, form):
    write_json(tmp_path / "config.json", CONFIG | in_config)
    if file:
        write_json(tmp_path / file, beside)
    checkpoint = read(tmp_path)
    assert formats(checkpoint) == (form, {})
    assert formats(preset(checkpoint.config["quantization_config"])) == (form, {})


def test_two_files_that_disagree_stop_the_build(tmp_path):
    write_json(tmp_path / "config.json", CONFIG | {"quantization_config": GPTQ | {"checkpoint_format": "gptq"}})
    write_json(tmp_path / "quantize_config.json", GPTQ | {"format": "gptq_v2"})
    with pytest.raises(InputError, match=r"'checkpoint_format' as .gptq., but quantize_config.json .* .gptq_v2."):
        read(tmp_path)


def test_settings_that_were_left_beside_16_bit_weights_pack_nothing(tmp_path):
    write_json(write_checkpoint(tmp_path, tensors()) / "quantize_config.json", GPTQ | {"desc_act": True})
    assert read(tmp_path).quantised(GRAPH) == GRAPH


def test_no_path_or_calibration_text_reaches_the_artifact():
    noisy = GPTQ | {"dataset": ["secret"], "tokenizer": "/home/a", "model_name_or_path": "/home/a", "meta": {"a": 1}}
    assert preset(noisy).config == preset(GPTQ).config


DYNAMIC = {
    r"+:.*\.1\..*down": {"bits": 8},
    ".*mlp": {"group_size": 32},
    r"-:.*\.0\..*up_proj": {},
    "lm_head": {"bits": 8},
}


@pytest.mark.parametrize(
    ("quantisation", "usual", "others"),
    [
        (
            GPTQ | {"dynamic": DYNAMIC, "lm_head": True},
            "int4/g64/sym/fp16",
            dict.fromkeys(("0.gate_proj", "1.gate_proj", "1.up_proj", "0.down_proj"), "int4/g32/sym/fp16")
            | {"0.up_proj": "None", "1.down_proj": "int8/g64/sym/fp16", "lm_head": "int8/g64/sym/fp16"},
        ),
        (
            GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]},
            "None",
            both("q_proj", "int4/g64/sym/fp16") | both("up_proj", "int4/g64/sym/fp16"),
        ),
        (AWQ | {"modules_to_not_convert": ["gate", "o_proj"]}, "int4/g64/asym/fp16", both("o_proj", "None")),
        (FP8 | {"ignored_layers": ["model.layers.1.mlp.up_proj"]}, "fp8/row/sym/fp32", {"1.up_proj": "None"}),
        (FP8 | {"weight_block_size": [128, 128], "modules_to_not_convert": [".*v_proj"]}, F8, both("v_proj", "None")),
        (
            compressed(
                weights(num_bits=8, strategy="channel", group_size=None) | {"targets": ["re:.*down_proj", "lm_head"]},
                weights(symmetric=False, scale_dtype="torch.float16") | {"targets": ["model.layers.0.mlp.down_proj"]},
                weights(),
                ignore=["re:.*1.*k_proj"],
            ),
            "int4/g64/sym/bf16",
            dict.fromkeys(("1.down_proj", "lm_head"), "int8/row/sym/bf16")
            | {"0.down_proj": "int4/g64/asym/fp16", "1.k_proj": "None"},
        ),
        (compressed(format="dense", kv_cache_scheme={"num_bits": 8}), "None", {}),
    ],
)
def test_each_module_gets_the_format_that_the_settings_give_it(quantisation, usual, others):
    checkpoint = preset(quantisation)
    assert formats(checkpoint) == (usual, others)
    assert formats(open_checkpoint(ModelSpec("tiny", architecture=json.loads(config_file(checkpoint.config))))) == (
        usual,
        others,
    )


@pytest.mark.parametrize(
    ("quantisation", "ordered"),
    [
        (GPTQ | {"desc_act": True}, True),
        (GPTQ | {"desc_act": True, "static_groups": True}, False),
        (GPTQ | {"desc_act": True, "group_size": -1}, False),
        *(
            (compressed(weights(actorder=it)), it in (True, "group"))
            for it in (True, "group", "weight", "static", None)
        ),
    ],
)
def test_only_scattered_groups_need_a_reorder(quantisation, ordered):
    graph = preset(quantisation).quantised(GRAPH)
    sources = [op.inputs[0] for op in graph.body if op.kind == "reorder"]
    assert sources == ["hidden", "mixed", "middle", "gated"] * ordered
    assert OpGraph.from_graph(graph).graph == graph and unquantised(graph) == GRAPH
    assert graph.parameters == GRAPH.parameters


@pytest.mark.parametrize(
    ("quantisation", "others"),
    [
        (GPTQ, None),
        (compressed(weights()), None),
        (FP8, "activations"),
        (compressed(weights() | {"input_activations": {"num_bits": 8}}), "activations"),
        (compressed(weights(), kv_cache_scheme={"num_bits": 8}), "the KV cache"),
    ],
)
def test_a_checkpoint_that_quantises_more_than_weights_says_that_it_runs_weight_only(quantisation, others):
    notes = [note.partition(", and keeps")[0] for note in preset(quantisation).notes]
    assert notes == [f"The checkpoint also quantises {others}. adamk runs it weight-only"] * bool(others)


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        *(({"quant_method": it}, rf"quantised \({it}\)") for it in ("aqlm", "bitsandbytes", "exl2", "auto-round")),
        ({"load_in_4bit": True}, r"\(bitsandbytes\)"),
        ({"bits": 4, "group_size": 64}, r"\(mlx\)"),
        (GPTQ | {"bits": 3}, "'bits' is 3. adamk supports only 4, 8"),
        (GPTQ | {"bits": None}, "'bits' is missing"),
        (GPTQ | {"group_size": 16}, "'group_size' is 16. Groups of 16"),
        (GPTQ | {"group_size": "128"}, "'group_size' is .128.. It must be a whole number"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'checkpoint_format' is .marlin"),
        (GPTQ | {"is_marlin_format": True}, "'is_marlin_format' is true"),
        (GPTQ | {"pack_dtype": "int16"}, "'pack_dtype' is .int16"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation' is .hadamard"),
        (GPTQ | {"dynamic": {"mlp": {"bits": 2}}}, "'dynamic.mlp.bits' is 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"'dynamic' has '\(', which is no regular expression"),
        (AWQ | {"version": "GEMV"}, "'version' is .gemv"),
        (AWQ | {"bits": 8}, "'bits' is 8"),
        (FP8 | {"fmt": "e5m2"}, "'fmt' is .e5m2"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        (FP8 | {"weight_block_size": [128]}, "'weight_block_size' is .128.. It must be a block's rows and columns"),
        (compressed(weights(), format="nvfp4-pack-quantized"), "'format' is .nvfp4"),
        (compressed(weights(), format="dense"), "'format' is .dense"),
        (compressed(weights(type="float", group_size=128)), "'config_groups.group_0.weights.group_size' is 128"),
        (compressed(weights(type="float", group_size=16)), "'format' is .pack-quantized"),
        (compressed(weights(type="float", group_size=16, actorder="group")), "actorder' is .group"),
        ({"quant_algo": "NVFP4_AWQ"}, "'quant_algo' is .NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "'group_size' is 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "'quantized_layers' is missing"),
        (compressed(weights(strategy="tensor_group")), "strategy' is .tensor_group"),
        (compressed(weights() | {"targets": ["Linear", "Embedding"]}), "keeps the embedding in 16 bits"),
        (compressed(weights(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (
            compressed(weights(), transform_config={"config_groups": {"u": {"apply": [{"location": "input"}]}}}),
            "does not transform activations",
        ),
    ],
)
def test_anything_else_is_refused_by_name(quantisation, message):
    with pytest.raises(InputError, match=message):
        preset(quantisation)


def test_a_refusal_names_modelopts_own_file(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}})
    with pytest.raises(InputError, match=r"hf_quant_config.json: 'quant_algo' is .W4A16_AWQ"):
        read(tmp_path)


_VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 4, 8, 128, 4.0, "", "(", "re:(", "Linear", "group", "block", "float"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["bits", "weights", "-:a"]), inner),
    max_leaves=3,
)
_KEYS = sorted(
    {*GPTQ, *AWQ, *compressed(), *weights()["weights"], "dynamic", "lm_head", "modules_to_not_convert", "targets"}
    | {"weight_block_size", "block_structure", "actorder", "scale_dtype", "sparsity_config", "transform_config"}
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.sampled_from(_KEYS), _VALUES, min_size=1, max_size=2))
def test_any_settings_are_refused_or_are_their_own_canonical_form(changes):
    whole = (base | changes for base in (GPTQ, AWQ, FP8, compressed(weights())))
    for quantisation in (*whole, compressed(weights(**changes)), compressed(weights() | changes)):
        try:
            checkpoint = preset(quantisation)
        except InputError:
            continue
        again = preset(checkpoint.config["quantization_config"])
        assert (again.config, again.quantised(GRAPH)) == (checkpoint.config, checkpoint.quantised(GRAPH))


@pytest.mark.skipif(not REAL.is_dir(), reason="the collection of public configs is not beside the checkout")
@pytest.mark.parametrize(
    ("name", "form", "dtype", "reorders"),
    [
        ("mistral-7b-gptq-actorder", W4, "fp16", 8),
        ("llama-2-7b-awq-transformers5", "int4/g128/asym/fp16", "fp16", 0),
        ("qwen3-32b-fp8", F8, "bf16", 0),
    ],
)
def test_public_configs_give_their_formats(name, form, dtype, reorders):
    checkpoint = read(REAL / name)
    assert (formats(checkpoint), checkpoint.dtype) == ((form, {}), dtype)
    assert len(checkpoint.quantised(GRAPH).orders()) == reorders


def asked(*overrides, **config):
    words = [f"model.architecture={json.dumps(CONFIG | config)}", "gpu=l20", *overrides]
    return open_checkpoint(load_deployment(words).model)


def test_rules_give_layers_and_modules_other_widths_and_the_last_one_wins():
    last = "{layers: -1, modules: 'up_proj, self_attn.o_proj', quantization: none}"
    rules = f"[{{modules: [mlp], quantization: w8a16}}, {last}]"
    others = both("gate_proj", W8) | both("down_proj", W8) | {"0.up_proj": W8, "1.up_proj": "None", "1.o_proj": "None"}
    assert formats(asked("model.quantization=W4A16", f"model.quantization_rules={rules}")) == (W4, others)


def test_the_head_of_a_tied_model_is_packed_as_a_copy_even_beside_stored_formats():
    checkpoint = asked("model.head_quantization=fp8", "model.quantization=w4a16", quantization_config=GPTQ)
    assert formats(checkpoint, TIED) == ("int4/g64/sym/fp16", {"lm_head": F8})
    graph = checkpoint.quantised(TIED)
    assert graph.prologue == TIED.prologue and graph.parameters == TIED.parameters and unquantised(graph) == TIED


@pytest.mark.parametrize(
    ("override", "config", "message"),
    [
        ("model.quantization=gptq", {}, "expected w4a16, w8a16, fp8, mxfp4, nvfp4 or none"),
        ("model.quantization=fp8", {"quantization_config": GPTQ}, "is fp8, but the checkpoint is .* w4a16"),
        ("model.quantization_rules=[{quantization: none}]", {"quantization_config": AWQ}, "rules.0 asks for none"),
        ("model.quantization_rules=[{layers: 2, quantization: fp8}]", {}, "has 2, but the model's layers are 0 to 1"),
        ("model.quantization_rules=[{modules: down, quantization: fp8}]", {}, "has 'down', .* mlp.down_proj"),
        ("model.quantization_rules=[{modules: lm_head, quantization: fp8}]", {}, "set model.head_quantization"),
        ("model.quantization_rules=[{layers: 1}]", {}, "quantization_rules.0.quantization is missing"),
        (
            "model.quantization_rules=[{layer: 1, quantization: fp8}]",
            {},
            "unknown key 'model.quantization_rules.0.layer",
        ),
    ],
)
def test_a_request_that_cannot_be_met_names_its_key(override, config, message):
    with pytest.raises(InputError, match=message):
        asked(override, **config).quantised(GRAPH)


def test_the_manuals_example_gives_the_formats_that_it_describes(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "quantization.md").read_text()
    (tmp_path / "it.yaml").write_text(manual.split("```yaml")[1].split("```")[0])
    graph = open_checkpoint(load_deployment(file=tmp_path / "it.yaml").model).quantised(decoder(layers=3, tied=True))
    inner = {name.split(".")[-2]: str(form) for name, form in graph.formats().items() if ".1." in name}
    assert len(graph.formats()) == 8 and graph.epilogue[-1].weights[0].format_in(0).label == "w8a16"
    assert inner == dict.fromkeys(inner, W4) | {"down_proj": W8} and len(inner) == 7
