"""Every form of a mixture's checkpoint gives the same stacks, or an error that names the tensor."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.checkpoint import open_checkpoint
from adamk.errors import InputError
from adamk.runtime.weights.given import adopt_weights
from adamk.spec import ModelSpec, QuantizationRule
from adamk.verify.upstream import Dequantised
from tests.capture.harness import capture_config
from tests.loading import load_weights
from tests.mixtures import fused_tensors, published_name, published_tensors, stacks_in, write_checkpoint
from tests.models import MIXTURES, save_tiny
from tests.quantised import in_turn, rewrite, rounded, words, write_awq, write_gptq

CPU = torch.device("cpu")
MIXTRAL, QWEN = MIXTURES["mixtral"], MIXTURES["qwen3-moe"]
FORMS = {"published": published_tensors, "fused": fused_tensors}
both_families = pytest.mark.parametrize("config", MIXTURES.values(), ids=MIXTURES)


def graph_of(config, folder=None, **asked):
    """As the capture pass, which exports each config only once."""
    model = ModelSpec("test", source=str(folder)) if folder else ModelSpec("test", architecture=config)
    checkpoint = open_checkpoint(replace(model, **asked))
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    graph = checkpoint.quantised(capture_config(plain).graph)
    checkpoint.account_for(graph)
    return graph


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        assert tensor.is_contiguous() and torch.equal(tensor, wanted[name]), name


@both_families
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_files_and_given_tensors_give_the_same_stacks(config, form, quantization, tmp_path):
    tensors = FORMS[form](config)
    graph = graph_of(config, write_checkpoint(tmp_path, config, tensors), quantization=quantization)
    wanted = stacks_in(fused_tensors(config))
    if quantization:
        assert {name.split(".")[-2] for name in graph.formats() if ".mlp." in name} == {
            "gate_proj",
            "up_proj",
            "down_proj",
        }
        wanted = adopt_weights(wanted, graph, CPU)
    assert_same(load_weights(tmp_path, graph, CPU), wanted)
    assert_same(adopt_weights(tensors, graph, CPU), wanted)
    assert_same(adopt_weights(wanted, graph, CPU), wanted)


@both_families
def test_what_transformers_saves_in_shards_loads(config, tmp_path):
    save_tiny(tmp_path, config, max_shard_size="200KB")
    assert open_checkpoint(ModelSpec("test", source=str(tmp_path))).config["num_local_experts"] in (4, 12)
    assert_same(load_weights(tmp_path, graph_of(config, tmp_path), CPU), stacks_in(fused_tensors(config)))


def test_a_given_stack_is_not_copied():
    given, name = fused_tensors(QWEN), "model.layers.0.mlp.experts.down_proj"
    assert adopt_weights(given, graph_of(QWEN), CPU)[f"{name}.weight"].data_ptr() == given[name].data_ptr()


def test_a_rule_can_pack_the_experts_alone():
    graph = graph_of(QWEN, quantization_rules=(QuantizationRule(quantization="w8a16", modules=("mlp",)),))
    assert len(graph.formats()) == 6
    assert all(".experts." in name for name in graph.formats())


_EXPERT, _FUSED = "model.layers.1.block_sparse_moe.experts.3.w2.weight", "model.layers.1.mlp.experts.gate_up_proj"
DAMAGE = {
    "missing": ("published", _EXPERT, lambda it: it.pop(_EXPERT)),
    "misshapen": ("published", _EXPERT, lambda it: it.update({_EXPERT: it[_EXPERT].T.contiguous()})),
    "one too many": ("published", "experts.4.w2", lambda it: it.update({_EXPERT.replace(".3.", ".4."): it[_EXPERT]})),
    "too few, fused": ("fused", _FUSED, lambda it: it.update({_FUSED: it[_FUSED][:3]})),
    "transposed": ("fused", _FUSED, lambda it: it.update({_FUSED: it[_FUSED].mT.contiguous()})),
}


@pytest.mark.parametrize(("form", "name", "change"), DAMAGE.values(), ids=DAMAGE)
def test_a_wrong_expert_is_named(form, name, change, tmp_path):
    tensors = FORMS[form](MIXTRAL)
    change(tensors)
    with pytest.raises(InputError, match=name):
        graph_of(MIXTRAL, write_checkpoint(tmp_path, MIXTRAL, tensors))
    with pytest.raises(InputError, match=name):
        adopt_weights(tensors, graph_of(MIXTRAL), CPU)


def write_fp8(source, target):
    def store(module, weight):
        blocks = weight.float().unflatten(0, (-1, 32)).unflatten(2, (-1, 64))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        parts = {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
        return parts, (codes.float() * scales).view(weight.shape)

    return rewrite(source, target, store, {"quant_method": "fp8", "weight_block_size": [32, 64]})


def write_compressed(source, target):
    def store(module, weight):
        codes, scales, _, values = rounded(weight, in_turn(weight.shape[1], 32), 4, symmetric=True)
        return {"weight_packed": words(codes, 4), "weight_scale": scales}, values

    weights = {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": True, "scale_dtype": "float16"}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head", "re:.*gate$"]}
    return rewrite(
        source, target, store, settings | {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}
    )


WRITERS = {
    "gptq": partial(write_gptq, group=32, ordered=False),
    "awq": partial(write_awq, group=64),
    "compressed-tensors": write_compressed,
    "fp8": write_fp8,
}


def quantised(config, writer, folder, kept=".gate."):
    """Gives the values that the checkpoint stands for. Tensors with `kept` in their names stay in 16 bits."""
    tensors = published_tensors(config)
    plain = {name: tensors.pop(name) for name in list(tensors) if kept in name or ".gate." in name}
    values = writer(write_checkpoint(folder / "source", config, tensors), folder)
    save_file(load_file(folder / "model.safetensors") | {k: v.clone() for k, v in plain.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    return values | {name: tensor.float() for name, tensor in plain.items()}


@both_families
@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_quantised_experts_keep_every_value(config, writer, tmp_path):
    values = quantised(config, writer, tmp_path)
    graph = graph_of(config, tmp_path)
    assert graph == graph_of(json.loads((tmp_path / "config.json").read_text()))  # The settings alone say the same.
    assert sum(".experts." in name for name in graph.formats()) == 6
    for name, tensor in Dequantised(graph, load_weights(tmp_path, graph, CPU)).items():
        names = [name.replace(".experts.", f".experts.{number}.") for number in range(len(tensor))]
        parts = [values[published_name(it, config)] for it in (names if tensor.ndim == 3 else [name])]
        assert torch.equal(tensor, torch.stack(parts).view(tensor.shape)), name


def test_fused_fp8_experts_load_as_separate_ones_do(tmp_path):
    quantised(QWEN, write_fp8, tmp_path)
    graph = graph_of(QWEN, tmp_path)
    wanted, tensors = load_weights(tmp_path, graph, CPU), load_file(tmp_path / "model.safetensors")
    for stem in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for fused, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for end in ("", "_scale_inv"):
                rows = [tensors.pop(f"{stem}.{number}.{it}_proj.weight{end}") for number in range(12) for it in parts]
                tensors[f"{stem}.{fused}_proj{end}"] = torch.cat(rows).unflatten(0, (12, -1))
    folder = write_checkpoint(tmp_path / "fused", json.loads((tmp_path / "config.json").read_text()), tensors)
    assert_same(load_weights(folder, graph_of(QWEN, folder), CPU), wanted)


def test_settings_may_list_mixtrals_own_names():
    listed = [[f"block_sparse_moe.experts.{number}.w{matrix}" for number in range(4)] for matrix in (1, 2, 3)]
    settings = {"quant_method": "gptq", "bits": 4, "modules_in_block_to_quantize": listed}
    assert [".experts." in name for name in graph_of(MIXTRAL | {"quantization_config": settings}).formats()] == [
        True
    ] * 6


def test_quantised_experts_that_cannot_be_served_are_refused(tmp_path):
    quantised(MIXTRAL, partial(write_gptq, group=32, ordered=True), tmp_path)
    with pytest.raises(InputError, match=r"experts.0.w1.weight' in activation order"):
        graph_of(MIXTRAL, tmp_path)

    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["desc_act"] = False
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="is in activation order"):
        load_weights(tmp_path, graph_of(MIXTRAL, tmp_path), CPU)

    quantised(MIXTRAL, WRITERS["gptq"], tmp_path, kept=".experts.2.")
    with pytest.raises(InputError, match=r"experts.2.w1.weight' in 16 bits, but a layer's experts must share"):
        graph_of(MIXTRAL, tmp_path)


def test_a_router_that_is_stored_quantised_stays_so(tmp_path):
    config = MIXTRAL | {"num_local_experts": 8}
    values = WRITERS["gptq"](write_checkpoint(tmp_path / "source", config, published_tensors(config)), tmp_path)
    graph, name = graph_of(config, tmp_path), "model.layers.1.mlp.gate.weight"
    assert name in graph.formats()
    loaded = Dequantised(graph, load_weights(tmp_path, graph, CPU))
    assert torch.equal(loaded[name], values[published_name(name, config)])
