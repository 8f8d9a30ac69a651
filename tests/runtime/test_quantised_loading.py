"""GPTQ and AWQ checkpoints, and 16-bit weights that are quantised as they load."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from adamk.errors import AdamkError, InputError
from adamk.graph import cost
from adamk.graph.codecs import WeightFormat, packing
from adamk.graph.quantised import own_copies, unquantised
from adamk.runtime import load
from adamk.runtime.model import load_own_copies
from adamk.runtime.weights import streaming
from adamk.runtime.weights.converting import quantise_packed
from adamk.runtime.weights.given import adopt_weights, random_weights
from adamk.spec import QuantizationRule
from adamk.verify.upstream import Dequantised
from tests.checkpoint.samples import GRAPH, HEAD, TABLE, TIED, VOCABULARY, read, tensors, write_checkpoint
from tests.graphs import decoder
from tests.loading import load_weights
from tests.quantised import write_awq, write_gptq
from tests.runtime.samples import write_artifact
from tests.runtime.test_weights import DEVICES

CPU = torch.device("cpu")
Q, K, DOWN = (f"model.layers.1.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"))
# No width is a multiple of 128, so every row's last group is short.
RAGGED = decoder(hidden=160, inner=352, heads=5, kv_heads=1, vocabulary=VOCABULARY, bias=True)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(packing, "_PIECE_WEIGHTS", {"cpu": 9000, "cuda": 9000})
    monkeypatch.setattr(streaming, "_WAITING_BYTES", {"cpu": 40_000, "cuda": 40_000})


@pytest.fixture
def plain(tmp_path):
    return write_checkpoint(tmp_path / "plain")


def loaded(folder, graph=GRAPH, device="cpu", **settings):
    graph = read(folder, **settings).quantised(graph)
    return graph, load_weights(folder, graph, device)


def assert_stands_for(graph, weights, values):
    torch.testing.assert_close(dict(Dequantised(graph, weights)), values, rtol=0, atol=0, check_device=False)


def edit(folder, change):
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(
        {name: it for name, it in (stored | change(stored)).items() if it is not None}, folder / "model.safetensors"
    )


def relabel(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("write", "options", "form", "reorders"),
    [
        (write_gptq, {}, "int4/g128/sym/fp16", 4),
        (write_gptq, {"group": 32, "symmetric": False, "head": True}, "int4/g32/asym/fp16", 5),
        (write_gptq, {"group": 64, "ordered": False, "version": 2}, "int4/g64/sym/fp16", 0),
        (write_gptq, {"group": -1}, "int4/row/sym/fp16", 0),
        (write_gptq, {"bits": 8, "symmetric": False, "version": 2}, "int8/g128/asym/fp16", 4),
        (write_gptq, {"bits": 8, "group": 256, "ordered": False}, "int8/g256/sym/fp16", 0),
        (write_awq, {}, "int4/g128/asym/fp16", 0),
        (write_awq, {"group": 32}, "int4/g32/asym/fp16", 0),
    ],
)
def test_a_checkpoint_loads_to_the_very_values_that_it_stands_for(tmp_path, device, write, options, form, reorders):
    values = write(write_checkpoint(tmp_path / "plain", tensors(RAGGED)), tmp_path / "packed", **options)
    graph, weights = loaded(tmp_path / "packed", RAGGED, device)
    assert set(map(str, graph.formats().values())) == {form}
    assert sum(op.kind == "reorder" for op in (*graph.body, *graph.epilogue)) == reorders
    assert {name: tensor.nbytes for name, tensor in weights.items()} == cost.tensor_bytes(graph)
    assert_stands_for(graph, weights, values)

    (tmp_path / "packed" / "model.safetensors").unlink()
    assert read(tmp_path / "packed").quantised(RAGGED) == graph


def logits(parent, graph, weights):
    engine = load(write_artifact(parent, graph=graph), weights, "cpu")
    return engine.teacher_force([5, 9, 200], [7, 3])


def test_activation_order_computes_what_the_unordered_values_do(tmp_path, plain):
    values = write_gptq(plain, tmp_path / "packed", group=32, head=True)
    graph = read(tmp_path / "packed").quantised(GRAPH)
    weights = load_weights(tmp_path / "packed", graph, "cpu", torch.float32)
    assert not torch.equal(weights[f"{Q}.order"], torch.arange(128))
    torch.testing.assert_close(logits(tmp_path / "a", graph, weights), logits(tmp_path / "b", GRAPH, values))


def test_a_module_that_was_left_in_16_bits_follows_its_neighbours_order(tmp_path, plain):
    values = write_gptq(plain, tmp_path, group=32)
    kept = tensors()[f"{K}.weight"]
    edit(tmp_path, lambda stored: {name: None for name in stored if K in name} | {f"{K}.weight": kept})
    graph, weights = loaded(tmp_path)
    assert graph.formats().keys() & {f"{Q}.weight", f"{K}.weight"} == {f"{Q}.weight"}
    assert_stands_for(graph, weights, values | {f"{K}.weight": kept.float()})

    graph, weights = loaded(tmp_path, quantization_rules=(QuantizationRule("w8a16", (1,), ("k_proj",)),))
    error = Dequantised(graph, weights)[f"{K}.weight"] - kept
    assert 0 < error.abs().max() < kept.abs().max() / 250


@pytest.mark.parametrize(("version", "stored"), [(1, 0x77777777), (2, 0x88888888 - 2**32)])
def test_both_versions_of_a_symmetric_zero_point_are_8_and_a_wrong_label_stops(tmp_path, plain, version, stored):
    values = write_gptq(plain, tmp_path, version=version)
    assert (load_file(tmp_path / "model.safetensors")[f"{Q}.qzeros"] == stored).all()
    assert_stands_for(*loaded(tmp_path), values)
    right, wrong = ("gptq", "gptq_v2") if version == 1 else ("gptq_v2", "gptq")
    for symmetric in (True, False):
        relabel(tmp_path, checkpoint_format=wrong, sym=symmetric)
        with pytest.raises(
            InputError, match=f"zero points as {stored & 15}, .* is {wrong}\\. .*set it to .{right}.\\."
        ):
            loaded(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_gptq_zero_point_of_0_stays_0_and_leaves_its_neighbours_alone(tmp_path, version):
    source = tensors()
    source[f"{Q}.weight"][[0, 3, 4, 7]] = source[f"{Q}.weight"][[0, 3, 4, 7]].abs()
    values = write_gptq(write_checkpoint(tmp_path / "plain", source), tmp_path, symmetric=False, version=version)
    graph, weights = loaded(tmp_path)
    zeros = packing.unpack_codes(weights[f"{Q}.weight"], graph.formats()[f"{Q}.weight"]).zeros
    assert (zeros[:8, 0] == 0).tolist() == [True, False, False, True, True, False, False, True]
    assert_stands_for(graph, weights, values)


def test_awq_interleaves_weights_and_zero_points_alike_and_has_no_offset(tmp_path, plain):
    write_awq(plain, tmp_path)
    counting = torch.full((128, 16), 0x75316420, dtype=torch.int32)
    columns = torch.arange(128.0)[:, None].expand(128, 128) % 8
    for codes, zeros, expected in ((counting, counting[:1] * 0, columns), (counting * 0, counting[:1], -columns)):
        parts = {f"{Q}.qweight": codes, f"{Q}.qzeros": zeros.clone(), f"{Q}.scales": torch.ones(1, 128).half()}
        edit(tmp_path, lambda _, parts=parts: parts)
        assert torch.equal(Dequantised(*loaded(tmp_path))[f"{Q}.weight"], expected)


def test_autogptqs_biases_of_zeros_are_passed_over(tmp_path, plain):
    values = write_gptq(plain, tmp_path)
    edit(tmp_path, lambda _: {f"{Q}.bias": torch.zeros(128).half(), f"{DOWN}.bias": torch.zeros(128).half()})
    assert_stands_for(*loaded(tmp_path), values)


def with_value(tensor, value):
    tensor.view(-1)[3] = value
    return tensor


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autoawqs_divisors_of_activations_must_all_be_one(tmp_path, plain, dtype):
    values, name = write_awq(plain, tmp_path), "model.layers.1.mlp.act.scales"
    edit(tmp_path, lambda _: {name: torch.ones(256, dtype=dtype)})
    graph, weights = loaded(tmp_path)
    assert_stands_for(graph, weights, values)
    edit(tmp_path, lambda stored: {name: with_value(stored[name], 1 + torch.finfo(dtype).eps)})
    for action in (lambda: read(tmp_path).account_for(graph), lambda: load_weights(tmp_path, graph, "cpu")):
        with pytest.raises(InputError, match=f"divides activations by '{name}', which is not all ones"):
            action()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda it: {f"{Q}.bias": torch.ones(128)}, {}, f"{Q}.bias, which the model does not use"),
        (lambda it: {f"{Q}.lora_A.weight": torch.ones(2, 128)}, {}, "lora_A.weight, which the model does not use"),
        (lambda it: {f"{Q}.weight": torch.ones(128, 128)}, {}, f"{Q}.weight, which the model does not use"),
        (lambda it: {f"{Q}.qzeros": None}, {}, f"lacks the tensor {Q}.qzeros"),
        (lambda it: {f"{Q}.g_idx": None}, {}, f"lacks the tensor {Q}.g_idx.*activation order"),
        (lambda it: {f"{K}.g_idx": it[f"{K}.g_idx"].flip(0)}, {}, f"{Q}, {K}, .*v_proj read the same input"),
        (lambda it: {f"{Q}.g_idx": with_value(it[f"{Q}.g_idx"], 4)}, {}, f"g_idx of '{Q}' does not give each group"),
        (
            lambda it: {f"{Q}.scales": with_value(it[f"{Q}.scales"], torch.inf)},
            {},
            f"'{Q}' has scales that are not fin",
        ),
        (lambda it: {f"{Q}.qzeros": with_value(it[f"{Q}.qzeros"], 5)}, {}, f"'{Q}' has zero points off the middle"),
        (lambda it: {}, {"desc_act": False}, "q_proj' is in activation order.*'desc_act' true"),
        (lambda it: {}, {"static_groups": True}, "q_proj' is in activation order"),
        (lambda it: {}, {"bits": 8}, r"qweight' as I32 \[16, 128\].*int8.*needs I32 \[32, 128\]"),
        (lambda it: {}, {"group_size": 64}, r"scales' as F16 \[4, 128\].*groups of 64.*needs F16 \[2, 128\]"),
        (lambda it: {}, {"quant_method": "awq", "checkpoint_format": None}, r"awq.*needs I32 \[128, 16\]"),
    ],
)
def test_tensors_that_disagree_with_the_settings_or_each_other_are_named(tmp_path, plain, change, settings, message):
    write_gptq(plain, tmp_path, group=32)
    edit(tmp_path, change)
    relabel(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


def test_modules_of_one_input_may_differ_in_group_size(tmp_path, plain):
    values = write_gptq(plain, tmp_path, group=64)
    finer = write_gptq(plain, tmp_path / "finer", group=32)
    edit(tmp_path, lambda _: {n: it for n, it in load_file(tmp_path / "finer/model.safetensors").items() if K in n})
    relabel(tmp_path, dynamic={K: {"group_size": 32}})
    assert_stands_for(*loaded(tmp_path), values | {f"{K}.weight": finer[f"{K}.weight"]})


def test_scales_of_another_type_shape_the_build_and_are_never_rounded(tmp_path, plain):
    write_awq(plain, tmp_path)
    from_settings = read(tmp_path).quantised(GRAPH)
    edit(tmp_path, lambda stored: {f"{Q}.scales": stored[f"{Q}.scales"].bfloat16()})
    graph, weights = loaded(tmp_path)
    assert graph.formats()[f"{Q}.weight"].scale_type == "bf16"
    assert_stands_for(from_settings, load_weights(tmp_path, from_settings, "cpu"), dict(Dequantised(graph, weights)))

    edit(tmp_path, lambda stored: {f"{Q}.scales": with_value(stored[f"{Q}.scales"], 1e-9)})
    with pytest.raises(InputError, match=f"'{Q}' has scales in BF16, which the artifact's fp16 would round"):
        load_weights(tmp_path, from_settings, "cpu")


def test_an_artifact_for_w4a16_takes_the_checkpoints_that_it_can_hold_and_names_the_others(tmp_path, plain):
    graph = read(plain, quantization="w4a16").quantised(GRAPH)
    for group in (128, 256, -1):
        values = write_gptq(plain, tmp_path, group=group, ordered=False)
        assert_stands_for(graph, load_weights(tmp_path, graph, "cpu"), values)
    for options, stored in (({"group": 64}, "int4/g64/sym"), ({"bits": 8}, "int8"), ({"symmetric": False}, ".*asym")):
        write_gptq(plain, tmp_path, ordered=False, **options)
        with pytest.raises(InputError, match=f"quantised as {stored}.*reads it as int4/g128/sym/fp16. Build"):
            load_weights(tmp_path, graph, "cpu")
    with pytest.raises(InputError, match="reads it as 16-bit numbers"):
        load_weights(tmp_path, GRAPH, "cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("label", ["w4a16", "w8a16", "fp8"])
def test_a_folder_given_tensors_and_random_weights_are_quantised_alike(tmp_path, device, label):
    source = random_weights(TIED, device)
    write_checkpoint(tmp_path, {name: it.cpu() for name, it in source.items()}, shards=2, tie_word_embeddings=True)
    rules = (QuantizationRule("none", (-1,), ("mlp",)),)
    graph, weights = loaded(
        tmp_path, TIED, device, quantization=label, head_quantization="w8a16", quantization_rules=rules
    )
    assert [weights[f"model.layers.{layer}.mlp.up_proj.weight"].dtype for layer in (0, 1)] == [
        torch.uint8,
        torch.bfloat16,
    ]
    assert torch.equal(weights[TABLE], source[TABLE])
    assert (Dequantised(graph, weights)[HEAD] - source[TABLE]).abs().max() < source[TABLE].abs().max() / 250

    target = next(iter(weights.values())).device
    state_dict = {name: it.cpu() for name, it in (source | {HEAD: source[TABLE]}).items()}
    for other in (adopt_weights(state_dict, graph, target), random_weights(graph, device)):
        torch.testing.assert_close(other, weights, rtol=0, atol=0)


@pytest.mark.parametrize("text", ["int4/g32/sym/fp16", "int4/g128/asym/bf16", "int8/row/sym/fp32", "fp8/g64/sym/fp16"])
def test_rounding_is_off_by_at_most_half_a_step_of_its_own_group(text):
    form = WeightFormat.parse(text)
    matrix = torch.randn(21, 300, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 300)
    matrix[2], matrix[3] = 0, matrix[3].abs()
    values = packing.unpack(quantise_packed(matrix, form), form, (21, 300), torch.float32)
    for ours, theirs in zip(*(it.split(form.group or 300, dim=1) for it in (values, matrix)), strict=True):
        most = theirs.abs().amax(1, keepdim=True)
        half_step = theirs.abs() / 16 + most / 448 / 1024 if form.codes == "fp8" else most / (2**form.bits - 1)
        # A scale is rounded up, in bf16 by up to 1 part in 128.
        assert ((ours - theirs).abs() <= half_step * 1.01).all()


def test_an_engines_own_weights_are_adopted_in_place_and_16_bit_ones_keep_their_order(tmp_path, plain):
    write_gptq(plain, tmp_path)
    graph, weights = loaded(tmp_path)
    adopted = adopt_weights(weights, graph, CPU)
    assert [it.data_ptr() for it in adopted.values()] == [it.data_ptr() for it in weights.values()]
    assert unquantised(graph) == GRAPH
    torch.testing.assert_close(adopt_weights(tensors(), graph, CPU), load_weights(plain, graph, "cpu"), rtol=0, atol=0)

    for change, message in (
        ({f"{Q}.order": torch.zeros(128, dtype=torch.int32)}, "each column's number once"),
        ({f"{Q}.weight": weights[f"{Q}.weight"][1:]}, r"needs floating-point .* or torch.uint8 \[16, 528\]"),
        ({f"{Q}.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)}, "is torch.float8_e4m3fn"),
    ):
        with pytest.raises(InputError, match=message):
            adopt_weights(weights | change, graph, CPU)
    with pytest.raises(InputError, match="For a quantised checkpoint, give its folder"):
        adopt_weights(load_file(tmp_path / "model.safetensors"), graph, CPU)


def test_a_plugin_loads_only_what_its_engine_cannot_lend(tmp_path):
    write_gptq(write_checkpoint(tmp_path / "plain", tensors(RAGGED)), tmp_path / "packed")
    graph, weights = loaded(tmp_path / "packed", RAGGED)
    copies = load_own_copies(write_artifact(tmp_path / "a", read(tmp_path / "packed"), graph), None, CPU)
    assert weights.keys() - copies.keys() == {TABLE, HEAD, "model.norm.weight"}
    torch.testing.assert_close(copies, {name: weights[name] for name in own_copies(graph)}, rtol=0, atol=0)
    assert load_own_copies(write_artifact(tmp_path / "b"), None, CPU) == {}


def test_a_bf16_model_with_fp16_scales_carries_values_beyond_fp16(tmp_path):
    source = tensors()
    source[TABLE] = source[TABLE] * 1e5
    source["model.layers.0.input_layernorm.weight"] *= 1e5
    write_gptq(write_checkpoint(tmp_path / "plain", source), tmp_path / "packed")
    checkpoint = read(tmp_path / "packed")
    assert checkpoint.dtype == "bf16"
    assert logits(tmp_path / "a", checkpoint.quantised(GRAPH), tmp_path / "packed").isfinite().all()
    narrow = write_artifact(tmp_path / "b", graph=checkpoint.quantised(replace(GRAPH, dtype="fp16")))
    with pytest.raises(AdamkError, match="overflowed: fp16 ends at 65,504"):
        load(narrow, tmp_path / "packed", "cpu").generate([5, 9], 2)
