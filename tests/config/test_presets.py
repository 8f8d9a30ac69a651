import json
from pathlib import Path

import pytest

from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.config import gpu_presets, load_deployment, model_presets

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "configs"

# The preset, the folder of its published config.json, and its published parameter count.
MODELS = {
    "llama7b": ("llama-2-7b", 6_738_415_616),
    "llama13b": ("llama-2-13b", 13_015_864_320),
    "llama70b": ("llama-2-70b", 68_976_648_192),
    "llama3-8b": ("llama-3.1-8b", 8_030_261_248),
    "llama3.2-1b": ("llama-3.2-1b", 1_235_814_400),
    "mistral7b": ("mistral-7b-v0.1", 7_241_732_096),
    "qwen2.5-1.5b": ("qwen2.5-1.5b", 1_543_714_304),
    "qwen3-0.6b": ("qwen3-0.6b", 596_049_920),
    "qwen3-1.7b": ("qwen3-1.7b", 1_720_574_976),
    "qwen3-8b": ("qwen3-8b", 8_190_735_360),
    "smollm2": ("smollm2-135m-instruct", 134_515_008),
    "phi3-mini": ("phi-3-mini-4k-instruct", 3_821_079_552),
    "phi4-mini": ("phi-4-mini", 3_836_021_760),
    "devstral-24b": ("devstral-small-2-24b", 23_572_403_200),
    "ministral3-8b": (None, 8_489_553_920),
    "falcon7b": ("falcon-7b-instruct", 6_921_720_704),
    "falcon40b": ("falcon-40b", 41_303_293_952),
    "gemma2-2b": ("gemma-2-2b-it", 2_614_341_888),
    "gemma4-26b-a4b": ("gemma-4-26b-a4b", 25_233_141_760),
    "glm4.7-flash": ("glm-4.7-flash", 29_943_390_976),
    "gemma4-31b": (None, 30_697_345_280),
    "qwen3-30b-a3b": ("qwen3-30b-a3b-2507", 30_532_122_624),
    "mixtral": ("mixtral-8x7b", 46_702_792_704),
    "gpt-oss-20b": ("gpt-oss-20b", 20_914_757_184),
    "nemotron3-nano": ("nemotron-3-nano-30b-a3b", 31_577_937_344),
    "qwen3.5-9b": ("qwen3.5-9b", 8_953_803_264),
    "qwen3.5-35b-a3b": ("qwen3.5-35b-a3b", 34_660_610_688),
}
# Keys that a decode step does not depend on.
UNUSED = {
    "_name_or_path", "initializer_range", "transformers_version", "pad_token_id", "max_window_layers",
    "router_aux_loss_coef",
}  # fmt: skip


def transformers_config(settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(**json.loads(json.dumps(settings)))


def architecture(name):
    return load_deployment([f"model={name}", "gpu=l20"]).model.architecture


def test_every_model_preset_is_checked_here():
    assert set(model_presets()) == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_preset_has_the_published_parameter_count(name):
    import torch
    from transformers import AutoModelForCausalLM

    from adamk.capture.model import without_hub_kernels

    with torch.device("meta"), without_hub_kernels():
        model = AutoModelForCausalLM.from_config(transformers_config(architecture(name)))
    assert model.num_parameters() == MODELS[name][1]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4.7-flash", "first_k_dense_replace", 1),
        ("qwen3.5-9b", "mamba_ssm_dtype", "float32"),
        ("qwen3.5-35b-a3b", "mamba_ssm_dtype", "float32"),
    ],
)
def test_a_preset_has_what_only_vllm_reads(name, key, value):
    """Without them, the benchmark's peer would not start, or would keep a recurrent state in 16 bits."""
    assert canonical_config(architecture(name), name)[key] == value


def test_ministral_3_is_what_transformers_gives_by_default():
    require_same_model(canonical_config(architecture("ministral3-8b"), "ours"), {"model_type": "ministral3"}, "theirs")


@pytest.mark.parametrize("name", [name for name, (folder, _) in MODELS.items() if folder])
def test_a_preset_means_what_the_published_config_means(name):
    path = PUBLISHED / MODELS[name][0] / "config.json"
    if not path.is_file():
        pytest.skip("the published config.json files are not beside the checkout")
    ours = transformers_config(architecture(name)).to_dict()
    theirs = (whole := transformers_config(json.loads(path.read_text()))).get_text_config().to_dict()
    keys = ours.keys() - UNUSED - ({"dtype"} if theirs["dtype"] is None else set())
    if whole.get_text_config() is not whole:
        keys -= {"architectures", "dtype", "quantization_config"}
        theirs["rope_parameters"].pop("type", None)
    assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
    configs = (canonical_config(it, name) for it in (architecture(name), json.loads(path.read_text())))
    require_same_model(*configs, str(path))


@pytest.mark.parametrize(
    ("name", "arch", "sms", "smem_bytes", "memory_mib", "bandwidth", "code_path"),
    [
        ("l20", "sm_89", 92, 101_376, 45_457, 864, "cp.async"),
        ("l4", "sm_89", 58, 101_376, 22_565, 300, "cp.async"),
        ("a10", "sm_86", 72, 101_376, 22_731, 600, "cp.async"),
        ("rtx4090", "sm_89", 128, 101_376, 24_080, 1008, "cp.async"),
        ("a100-pcie", "sm_80", 108, 166_912, 81_049, 1935, "cp.async"),
        ("a100", "sm_80", 108, 166_912, 81_157, 2039, "cp.async"),
        ("h100", "sm_90", 132, 232_448, 81_007, 3352, "bulk"),
        ("h200", "sm_90", 132, 232_448, 143_156, 4800, "bulk"),
        ("b200", "sm_100", 148, 232_448, 182_631, 7672, "bulk"),
        ("rtx5090", "sm_120", 170, 101_376, 32_109, 1792, "bulk"),
    ],
)
def test_a_cards_figures(name, arch, sms, smem_bytes, memory_mib, bandwidth, code_path):
    gpu = gpu_presets()[name]
    assert (gpu.arch, gpu.sms, gpu.smem_bytes, gpu.code_path) == (arch, sms, smem_bytes, code_path)
    assert (gpu.memory_bytes, gpu.bandwidth_gb_s, gpu.registers) == (memory_mib << 20, bandwidth, 65_536)


def test_each_listed_card_can_be_chosen_by_its_name():
    cards = gpu_presets()
    assert len(cards) >= 14
    for name, card in cards.items():
        assert load_deployment(["model=smollm2", f"gpu={name.upper()}"]).gpu == card
