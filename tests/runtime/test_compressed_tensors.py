"""Checkpoints that the compressed-tensors library writes, against what the library reads from them."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from adamk.errors import InputError
from adamk.graph.codecs import WeightFormat
from adamk.graph.codecs.packing import pack, unpack
from adamk.runtime import load
from adamk.runtime.weights.converting import quantise
from tests.checkpoint.samples import CONFIG, GRAPH, read, tensors, write_checkpoint, write_json
from tests.models import tiny_model
from tests.quantised import rewrite
from tests.runtime.samples import write_artifact
from tests.runtime.test_quantised_loading import Q, assert_stands_for, edit, loaded, relabel

pytest.importorskip("compressed_tensors")

from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
STATIC = {"input_activations": {"num_bits": 8, "strategy": "tensor"}}


def group(weights, targets=("Linear",), **others):
    return {"targets": list(targets), "weights": weights, **others}


def save_compressed(folder, groups, **settings):
    """Gives the library's own float32 values for the files."""
    model = tiny_model(CONFIG).bfloat16()
    named = {f"group_{number}": each for number, each in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, **{"ignore": ["lm_head"]} | settings)
    apply_quantization_config(model, config, show_progress=False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.rand(parameter.shape, generator=generator)
        if name.endswith("_scale"):
            parameter.data = (0.002 + noise / 50).to(parameter.dtype)
        elif name.endswith("_zero_point") and not parameter.is_floating_point():
            scheme = model.get_submodule(name.rpartition(".")[0]).quantization_scheme
            if name.endswith("weight_zero_point") and not scheme.weights.symmetric:
                parameter.data = ((noise - 0.5) * 2**scheme.weights.num_bits).floor().to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_json(folder / "config.json", CONFIG)
    save_file({name: it.contiguous() for name, it in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)

    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):  # The library multiplies in the scales' type.
            parameter.data = parameter.data.float()
    compressor.decompress_model(model)
    return {name: model.get_parameter(name).data.float() for name in GRAPH.tensors()}


@pytest.mark.parametrize(
    ("groups", "settings", "forms"),
    [
        ([group(INT4)], {}, "int4/g32/sym"),
        ([group(INT4 | {"symmetric": False, "group_size": 128, "actorder": "weight"})], {}, "int4/g128/asym"),
        ([group({"num_bits": 4, "strategy": "channel", "symmetric": False})], {}, "int4/row/asym"),
        ([group(INT4 | {"num_bits": 8, "symmetric": False})], {"ignore": []}, "int8/g32/asym"),
        ([group({"strategy": "channel"}, **STATIC)], {}, "int8/row/sym"),
        ([group({"strategy": "tensor", "symmetric": False}, **STATIC)], {}, "int8/row/asym"),
        ([group(INT4, **STATIC)], {}, "int4/g32/sym"),
        ([group(FP8 | {"strategy": "tensor"}, input_activations=FP8)], {"kv_cache_scheme": FP8}, "fp8/row/sym"),
        ([group(FP8 | {"strategy": "channel"})], {}, "fp8/row/sym"),
        ([group(FP8 | {"strategy": "group", "group_size": 64})], {}, "fp8/g64/sym"),
        ([group(FP8 | {"strategy": "block", "block_structure": [48, 128]})], {}, "fp8/g128/sym"),
        (
            [group(FP8 | {"strategy": "channel"}, ["re:.*down_proj"]), group(INT4, ["re:.*self_attn.*proj"])],
            {"ignore": ["lm_head", "model.layers.0.self_attn.v_proj"]},
            "fp8/row/sym int4/g32/sym",
        ),
    ],
)
def test_adamk_reads_what_the_library_reads(tmp_path, groups, settings, forms):
    values = save_compressed(tmp_path, copy.deepcopy(groups), **settings)
    graph, weights = loaded(tmp_path)
    assert set(map(str, graph.formats().values())) == {f"{form}/bf16" for form in forms.split()}
    assert_stands_for(graph, weights, values)
    (tmp_path / "model.safetensors").unlink()
    assert read(tmp_path).quantised(GRAPH) == graph


def test_older_files_with_activation_order_and_unpacked_zero_points(tmp_path):
    """The library no longer writes these, so it packs the codes and the test does the rest."""
    generator = torch.Generator()

    def store(module, weight):
        rows, columns = weight.shape
        groups = torch.randperm(columns, generator=generator.manual_seed(columns), dtype=torch.int32) // 32
        generator.manual_seed(len(module))
        codes, zeros = (
            torch.randint(-8, 8, (rows, size), generator=generator).char() for size in (columns, columns // 32)
        )
        scales = torch.rand(zeros.shape, generator=generator).bfloat16()
        parts = {"weight_packed": pack_to_int32(codes, 4), "weight_scale": scales, "weight_zero_point": zeros}
        parts |= {"weight_g_idx": groups, "weight_shape": torch.tensor(weight.shape)}
        return parts, (codes - zeros[:, groups]).float() * scales[:, groups]

    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "frozen"}
    settings |= {"config_groups": {"a": group(INT4 | {"symmetric": False, "actorder": "group"})}}
    values = rewrite(write_checkpoint(tmp_path / "plain"), tmp_path, store, settings)
    assert_stands_for(*loaded(tmp_path), values)


def test_codes_wider_than_the_settings_say_are_refused(tmp_path):
    save_compressed(tmp_path, [group({"strategy": "channel"}, **STATIC)])
    relabel(tmp_path, config_groups={"a": group({"strategy": "channel", "num_bits": 4})})
    with pytest.raises(InputError, match="codes of more than the 4 bits"):
        loaded(tmp_path)


def test_fp8_in_blocks_is_what_transformers_dequantises(tmp_path):
    from transformers import AutoModelForCausalLM

    def store(module, weight):
        scales = torch.rand(len(weight) // 64, weight.shape[1] // 128, generator=generator) / 500 + 0.001
        return {"weight": (weight * 500).to(torch.float8_e4m3fn), "weight_scale_inv": scales}, None

    generator = torch.Generator().manual_seed(0)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [64, 128]}
    rewrite(write_checkpoint(tmp_path / "plain"), tmp_path, store, settings)
    graph, weights = loaded(tmp_path)
    assert "runs it weight-only" in " ".join(load(write_artifact(tmp_path / "a", graph=graph), tmp_path, "cpu").notes)

    relabel(tmp_path, dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    assert_stands_for(graph, weights, dict(theirs))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_fp8_with_one_scale_for_a_matrix_passes_over_the_scales_of_activations(tmp_path, shape):
    def store(module, weight):
        codes, scale = (weight * 512).to(torch.float8_e4m3fn), torch.full(shape, len(module) / 8191)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}, codes.float() * scale

    settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    values = rewrite(write_checkpoint(tmp_path / "plain"), tmp_path, store, settings)
    edit(tmp_path, lambda _: {"model.layers.0.self_attn.kv_scale": torch.ones(())})
    assert_stands_for(*loaded(tmp_path), values)


@pytest.mark.parametrize(("codes", "symmetric"), [("int4", True), ("int4", False), ("int8", True), ("fp8", True)])
def test_rounding_on_loading_is_the_librarys(codes, symmetric):
    form, matrix = WeightFormat(codes, 32, symmetric, "fp32"), tensors()[f"{Q}.weight"].float()
    args = QuantizationArgs(**INT4 | {"num_bits": form.bits, "symmetric": symmetric} | (FP8 if codes == "fp8" else {}))
    scales, zeros = calculate_qparams(*matrix.unflatten(1, (-1, 32)).aminmax(dim=-1), args)
    ours = quantise(matrix, form)
    torch.testing.assert_close(ours.scales, scales, rtol=1e-6, atol=0)
    values = unpack(pack(ours, form), form, matrix.shape, torch.float32)
    # A weight midway between two codes may go to either.
    errors = (it - matrix for it in (values, fake_quantize(matrix, scales, zeros, args)))
    torch.testing.assert_close(*map(torch.abs, errors), rtol=0, atol=1e-6)
