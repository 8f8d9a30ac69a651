"""The text model inside a multimodal checkpoint."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from adamk.artifact.engines import WRAPPER, serving_engines
from adamk.artifact.vllm import engine_options
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.quantisation.methods import scheme_of
from adamk.errors import InputError
from adamk.graph.codecs.packing import dequantise
from adamk.runtime.plugins.fit import Host, check_host
from tests.capture.harness import capture_config, capture_folder, distance
from tests.checkpoint.samples import read
from tests.loading import load_weights
from tests.models import FAMILIES, OTHER_FAMILIES, tiny_model
from tests.runtime.samples import write_artifact

TEXT = {key: value for key, value in OTHER_FAMILIES["ministral3"].items() if key != "architectures"}
VISION = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
MISTRAL3 = {
    "model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": TEXT,
    "vision_config": VISION | {"num_attention_heads": 2},
}  # fmt: skip


@pytest.fixture(scope="module")
def model():
    return tiny_model(TEXT)


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("as_published", [True, False])
def test_what_transformers_saves_gives_the_wrappers_logits(tmp_path, model, as_published):
    config = AutoConfig.for_model(**json.loads(json.dumps(MISTRAL3)), tie_word_embeddings=False)
    wrapper = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    wrapper.model.language_model, wrapper.lm_head = model.model, model.lm_head
    wrapper.save_pretrained(tmp_path, save_original_format=as_published)
    assert b"vision_tower" in (tmp_path / "model.safetensors").read_bytes()

    graph = capture_folder(tmp_path).graph
    assert graph == capture_config(TEXT).graph
    loaded = load_weights(tmp_path, graph, "cpu", torch.float32)
    wrapper.state_dict = lambda: loaded
    assert distance(graph, wrapper) < 1e-5
    assert any("takes no image" in note for note in read(tmp_path).notes)


def test_fp8_with_a_scale_for_each_matrix_as_devstral_has_it(tmp_path, model):
    tensors, wanted = {"vision_tower.ln_pre.weight": torch.ones(16)}, {}
    for name, weight in model.state_dict().items():
        stored = f"language_model.{name}"
        tensors[stored] = weight.bfloat16()
        if "_proj" in name:
            scale = (weight.abs().max() / 448).bfloat16()
            tensors[stored] = (weight / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors |= {f"{stored}_scale_inv": scale, stored.replace(".weight", ".activation_scale"): scale + 1}
            wanted[name] = tensors[stored].float() * scale.float()
    skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    settings = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": skipped}
    graph = capture_folder(write(tmp_path, MISTRAL3 | {"quantization_config": settings}, tensors)).graph
    loaded = load_weights(tmp_path, graph, "cpu")
    assert graph.formats().keys() == wanted.keys()
    for name, form in graph.formats().items():
        assert torch.equal(dequantise(loaded[name], form, wanted[name].shape, torch.float32), wanted[name])


@pytest.mark.parametrize(
    "ignored",
    [
        ["language_model.model.layers.0.mlp.up_proj", "language_model.lm_head"],
        ["model.language_model.layers.0.mlp.up_proj", "lm_head"],
        [r"re:model\.language_model\.layers\.0\.", "re:.*lm_head"],
    ],
)
def test_quantisation_settings_name_the_wrappers_modules(ignored):
    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 8}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    storage_of = scheme_of(settings | {"ignore": ignored}, "bf16", "config.json").storage_of
    modules = ("model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj", "lm_head")
    assert [bool(storage_of(it)) for it in modules] == [False, True, False]


def test_qwen2_vl_as_it_was_published_is_a_qwen2_that_only_vllms_plugin_takes(tmp_path):
    alone = FAMILIES["qwen2"]
    config = alone | {
        "model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"], "vision_config": {"depth": 1},
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    }  # fmt: skip
    tensors = {name: it.detach().bfloat16() for name, it in tiny_model(alone).named_parameters()}
    graph = capture_folder(write(tmp_path, config, tensors | {"visual.merger.ln_q.weight": torch.ones(8)})).graph
    assert graph == capture_config(alone).graph
    artifact = write_artifact(tmp_path, read(tmp_path), graph)
    assert serving_engines(artifact) == ("vllm",) and engine_options(artifact)["language_model_only"]
    other = replace(artifact, model_config={**artifact.model_config, WRAPPER: "ovis2"})
    with pytest.raises(InputError, match="a multimodal checkpoint of the type ovis2 around it"):
        check_host(other, Host(torch.device("cpu"), torch.bfloat16, 16))


def test_a_wrapper_may_leave_the_text_models_sizes_and_its_tie_unsaid():
    llava = canonical_config({"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}, "")
    assert (llava["hidden_size"], llava["vocab_size"], llava["tie_word_embeddings"]) == (4096, 32064, False)
    gemma = canonical_config({"model_type": "gemma3", "text_config": {"hidden_size": 2560}, "eos_token_id": [1, 6]}, "")
    assert (gemma["model_type"], gemma["tie_word_embeddings"], gemma["eos_token_id"]) == ("gemma3_text", True, [1, 6])


def test_a_tensor_of_the_text_model_is_never_taken_for_a_towers(tmp_path, model):
    tensors = {f"language_model.{name}": it for name, it in model.state_dict().items()}
    with pytest.raises(InputError, match=r"holds the tensor model\.norm\.bias"):
        capture_folder(write(tmp_path, MISTRAL3, tensors | {"language_model.model.norm.bias": torch.ones(64)}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "paligemma"}, "attends in both directions"),
        ({"model_type": "homemade"}, "does not know this type"),
        ({"architectures": ["Mistral3Model"]}, "not a causal language model"),
        ({"text_config": TEXT | {"hidden_size": "wide"}}, "is not valid.*hidden_size"),
    ],
)
def test_a_wrapper_that_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        capture_config(MISTRAL3 | change)
