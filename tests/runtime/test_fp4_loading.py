"""NVFP4 and MXFP4 checkpoints of dense models and mixtures, as ModelOpt and compressed-tensors store them."""

import json

import pytest
import torch
from safetensors.torch import save_file

from adamk.errors import InputError
from adamk.verify.upstream import Dequantised
from tests.capture.harness import capture_config
from tests.checkpoint.samples import CONFIG, GRAPH, read, write_checkpoint, write_json
from tests.graph.test_fp4 import VALUES
from tests.mixtures import published_tensors
from tests.mixtures import write_checkpoint as write_mixture
from tests.models import MIXTURES, tiny_model
from tests.quantised import rewrite
from tests.runtime.test_quantised_loading import DOWN, Q, assert_stands_for, edit, loaded

FP8 = torch.float8_e4m3fn
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        **{f"model.layers.{layer}.mlp.{name}_proj": NVFP4 for layer in (0, 1) for name in ("gate", "up", "down")},
        "model.layers.0.self_attn": {"quant_algo": "FP8"},
        Q: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    },
}


def write_modelopt(source, target, settings, algorithm=lambda module: "NVFP4"):
    """Random codes and scales, with a scale of its own for each matrix. Gives the values that they stand for."""
    generator = torch.Generator().manual_seed(0)

    def store(module, weight):
        (rows, columns), scale = weight.shape, (1 + torch.rand((), generator=generator)) / 9000
        if not algorithm(module):
            return {"weight": weight}, weight.float()
        if algorithm(module) != "NVFP4":
            scale = scale if algorithm(module) == "FP8" else scale * (1 + torch.rand(rows, generator=generator))
            codes = (100 * torch.randn(rows, columns, generator=generator)).clamp(-448, 448).to(FP8)
            return {"weight": codes, "weight_scale": scale}, codes.float() * scale.view(-1, 1)
        codes = torch.randint(16, (rows, columns), generator=generator)
        blocks = torch.randint(127, (rows, columns // 16), generator=generator).byte().view(FP8)
        stored = {"weight": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": blocks}
        stored |= {"weight_scale_2": scale, "input_scale": torch.ones(())}
        return stored, VALUES[codes] * blocks.float().repeat_interleave(16, dim=1) * scale

    return rewrite(source, target, store, {"quant_method": "modelopt", **settings})


def _mixed(module):
    entries = (entry for name, entry in MIXED["quantized_layers"].items() if module.startswith(name))
    return next(entries, {}).get("quant_algo")


@pytest.mark.parametrize("own_file", [False, True])
@pytest.mark.parametrize(
    ("settings", "algorithm", "forms"),
    [
        (NVFP4 | {"ignore": ["lm_head", "model.layers.0.s*"]}, lambda it: None if ".0.s" in it else "NVFP4", {"nvfp4"}),
        (MIXED, _mixed, {"nvfp4", "fp8"}),
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head"]}, lambda _: "FP8", {"fp8"}),
    ],
)
def test_modelopts_values_load_unchanged(tmp_path, settings, algorithm, forms, own_file):
    folder = tmp_path / "quantised"
    values = write_modelopt(write_checkpoint(tmp_path / "plain"), folder, settings, algorithm)
    if own_file:
        write_json(folder / "config.json", CONFIG)
        write_json(folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": settings})
    graph, weights = loaded(folder)
    assert {form.label for form in graph.formats().values()} == forms
    assert_stands_for(graph, weights, values)
    assert "also quantises activations" in " ".join(read(folder).notes)
    (folder / "model.safetensors").unlink()
    assert read(folder).quantised(GRAPH) == graph


def test_each_expert_keeps_its_own_scale(tmp_path):
    config = MIXTURES["mixtral"]
    source, folder = write_mixture(tmp_path / "plain", config, published_tensors(config)), tmp_path / "quantised"
    values = write_modelopt(source, folder, NVFP4, lambda module: "NVFP4" if ".experts." in module else None)
    found = Dequantised(*loaded(folder, capture_config(config).graph))["model.layers.1.mlp.experts.up_proj.weight"]
    for expert, matrix in enumerate(found):
        assert torch.equal(matrix, values[f"model.layers.1.block_sparse_moe.experts.{expert}.w3.weight"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight_scale_2", lambda _: None, "lacks the tensor .*weight_scale_2"),
        ("weight_scale_2", lambda it: it / 0, "scales that are not finite"),
        ("weight_scale", lambda it: (it.view(torch.uint8) | 127).view(FP8), "block scales that are negative or NaN"),
        ("weight_scale", lambda it: it[:, :8].contiguous(), r"in modelopt, nvfp4 needs F8_E4M3 \[128, 16\]"),
        ("pre_quant_scale", lambda _: torch.ones(256), "pre_quant_scale.*does not use"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, change, message):
    write_modelopt(write_checkpoint(tmp_path / "plain"), tmp_path, NVFP4)
    edit(tmp_path, lambda stored: {f"{DOWN}.{name}": change(stored.get(f"{DOWN}.{name}"))})
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("schemes", "forms"),
    [
        ({"NVFP4": ["Linear"]}, {"nvfp4"}),
        ({"MXFP4A16": ["Linear"]}, {"mxfp4"}),
        ({"NVFP4A16": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*[qkv]_proj"]}, {"nvfp4", "fp8"}),
    ],
)
def test_adamk_reads_what_compressed_tensors_reads(tmp_path, schemes, forms):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, generator = tiny_model(CONFIG).bfloat16(), torch.Generator().manual_seed(0)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=["lm_head"]), show_progress=False)
    # The library multiplies in bf16, which is exact for these.
    for name, parameter in model.named_parameters():
        powers = 2.0 ** torch.randint(3, parameter.shape, generator=generator)
        if name.endswith("global_scale"):
            parameter.data = 512 * powers
        elif name.endswith("weight_scale"):
            blocks = "NVFP4" in json.dumps(schemes) and parameter.shape[1] > 1
            parameter.data = (powers * (13 if blocks else 2**-6)).to(parameter.dtype)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_json(tmp_path / "config.json", CONFIG)
    save_file({name: it.contiguous() for name, it in model.state_dict().items()}, tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    graph, weights = loaded(tmp_path)
    assert {form.label for form in graph.formats().values()} == forms
    assert_stands_for(graph, weights, {name: model.get_parameter(name).data.float() for name in GRAPH.tensors()})
