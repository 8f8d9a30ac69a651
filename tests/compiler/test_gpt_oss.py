"""gpt-oss, from its checkpoints through the compiler to transformers' logits."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss import modeling_gpt_oss

from adamk.artifact.engines import declined_features, engines_of
from adamk.capture import capture
from adamk.errors import InputError
from adamk.graph.codecs import MXFP4, NVFP4, WeightFormat, packing
from adamk.graph.quantised import with_formats
from adamk.measure.baseline import TorchStep
from adamk.measure.reference import float32_logits
from adamk.measure.workload import random_workload
from adamk.passes.fuse import fuse
from adamk.passes.shard import sharding_of
from adamk.passes.smem import solve
from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import adopt_weights, random_weights
from adamk.scheduling.rows import Row
from adamk.spec import ModelSpec, QuantizationRule
from adamk.verify.logits import check_logits
from adamk.verify.upstream import Dequantised
from tests.capture.harness import capture_config
from tests.checkpoint.samples import read
from tests.gpt_oss import QUANTISED, mxfp4_tensors
from tests.graphs import decoder, mixture
from tests.graphs import packed as packed_graph
from tests.kernels.rig import distance
from tests.loading import load_weights
from tests.mixtures import write_checkpoint
from tests.models import GPT_OSS, tiny_model
from tests.passes.shapes import target
from tests.ranks.cutting import cut_weights
from tests.runtime.samples import write_artifact

CPU = torch.device("cpu")
TOKENS = torch.randint(203, (40,), generator=torch.Generator().manual_seed(0)).tolist()
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def graph():
    return capture_config(GPT_OSS).graph


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS]), use_cache=False).logits[0, [11, *range(29, 40)]]


def interpreted(graph, weights):
    """A prompt in two chunks, and then decoding: all past the window, and past rope's original context."""
    interpreter = Interpreter(graph, weights, PagedCache(graph, 3, 16, "cpu", torch.float32))
    pieces = [(0, 12), (12, 30), *((at, at + 1) for at in range(30, 40))]
    return torch.cat([interpreter.forward([Row(TOKENS[start:end], start, [2, 0, 1])]) for start, end in pieces])


def widened(stored):
    found = dict(stored)
    for name in (it.removesuffix("_blocks") for it in stored if it.endswith("_blocks")):
        found[name] = convert_moe_packed_tensors(found.pop(f"{name}_blocks"), found.pop(f"{name}_scales")).contiguous()
    return found


def test_prefill_and_decoding_give_transformers_logits(graph):
    model = tiny_model(GPT_OSS)
    assert graph.parameters == model.num_parameters()
    assert [state.window for state in graph.states.values()] == [8, 0]
    assert distance(interpreted(graph, adopt_weights(model.state_dict(), graph, CPU)), logits_of(model)) < 1e-5


@pytest.mark.parametrize(
    "part", ["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias", "o_proj.bias", "limit"]
)
def test_the_tiny_model_would_show_the_loss_of(part):
    model = tiny_model(GPT_OSS)
    wanted = logits_of(model)
    for name, parameter in model.named_parameters():
        parameter.data *= not name.endswith(part)
    for layer in model.model.layers if part == "limit" else ():
        layer.mlp.experts.limit = 1e9
    assert distance(logits_of(model), wanted) > 0.005


@pytest.mark.parametrize("quantization", [None, "w4a16"])
def test_a_16_bit_checkpoint_loads_as_the_model_holds_it(graph, tmp_path, monkeypatch, quantization):
    monkeypatch.setattr(packing, "_PIECE_WEIGHTS", {"cpu": 9000, "cuda": 9000})
    model = tiny_model(GPT_OSS)
    model.save_pretrained(tmp_path)
    graph = read(tmp_path, quantization=quantization).quantised(graph)
    loaded = load_weights(tmp_path, graph, "cpu", torch.float32)
    torch.testing.assert_close(loaded, adopt_weights(model.state_dict(), graph, CPU), rtol=0, atol=0)


def test_the_published_layout_gives_the_logits_of_transformers_own_dequantiser(graph, tmp_path):
    stored = mxfp4_tensors()
    packed = read(write_checkpoint(tmp_path, QUANTISED, stored)).quantised(graph)
    assert packed == capture_config(QUANTISED).graph
    assert [(name.split(".")[4], form) for name, form in packed.formats().items()] == [("experts", MXFP4)] * 6

    model = tiny_model(GPT_OSS)
    model.load_state_dict(widened(stored))
    assert distance(interpreted(packed, load_weights(tmp_path, packed, "cpu", torch.float32)), logits_of(model)) < 1e-5


def test_published_experts_that_were_saved_in_16_bits_round_back_exactly(graph, tmp_path):
    packed, stored = capture_config(QUANTISED).graph, mxfp4_tensors()
    published = load_weights(write_checkpoint(tmp_path / "published", QUANTISED, stored), packed, "cpu")
    folder = write_checkpoint(tmp_path / "widened", GPT_OSS, widened(stored))
    assert (
        read(folder, quantization_rules=(QuantizationRule("mxfp4", modules=("experts",)),)).quantised(graph) == packed
    )
    rounded = load_weights(folder, packed, "cpu")
    torch.testing.assert_close(dict(Dequantised(packed, rounded)), dict(Dequantised(packed, published)), rtol=0, atol=0)


def test_verify_passes_on_the_published_layout(graph, tmp_path):
    checkpoint = read(write_checkpoint(tmp_path / "model", QUANTISED, mxfp4_tensors()))
    engine = load(write_artifact(tmp_path, checkpoint, checkpoint.quantised(graph), max_context=24), device="cpu")
    assert not check_logits(engine).faults


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", None, r"lacks the tensor .*experts\.0\.down_proj\.weight_scale"),
        ("down_proj_bias", None, r"lacks the tensor .*down_proj\.bias"),
        ("gate_up_proj_blocks", lambda it: it.flatten(2), r"but the model needs \[6, 640, 2, 16\]"),
        ("down_proj_scales", lambda it: it.fill_(255), "scales that are not finite"),
        ("down_proj_scales", lambda it: it.float(), r"as F32 \[64, 10\], but .* needs U8"),
        ("down_proj", lambda _: torch.zeros(6, 320, 64), "twice"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, change, message):
    stored = mxfp4_tensors()
    before = stored.pop(f"{EXPERTS}.{name}", None)
    write_checkpoint(tmp_path, QUANTISED, stored | ({f"{EXPERTS}.{name}": change(before)} if change else {}))
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path, capture_config(QUANTISED).graph, "cpu")


def in_format(graph, form):
    return with_formats(graph, {name: form for name, shape in graph.tensors().items() if form and len(shape) == 3})


@pytest.mark.parametrize("form", [None, MXFP4, NVFP4], ids=str)
def test_the_reference_and_the_baseline_agree_with_the_interpreter(graph, form):
    graph = in_format(graph, form)
    weights = adopt_weights(tiny_model(GPT_OSS).state_dict(), graph, CPU)
    pool = PagedCache(graph, 2, 16, "cpu", torch.float32)
    workload = random_workload(graph, pool, 1, 20, 32)
    reference, baseline = float32_logits(weights, workload), TorchStep(dict(weights), workload).bind()()[0]
    wanted = Interpreter(graph, weights, pool).forward([Row(workload.tokens.tolist(), 19, workload.tables[0].tolist())])
    assert max(distance(reference, wanted), distance(baseline, wanted)) < 1e-5


@pytest.mark.parametrize("form", [None, MXFP4, NVFP4, WeightFormat.parse("int4/g128/asym/fp16")], ids=str)
def test_two_ranks_hold_the_experts_unchanged_and_then_zeros(graph, form):
    graph = in_format(graph, form)
    sharding, weights = sharding_of(graph, 2), random_weights(graph, "cpu")
    whole = Dequantised(graph, weights)
    parts = [Dequantised(sharding.graph, cut_weights(sharding, weights, rank)) for rank in (0, 1)]
    for name, axis in (("down_proj.weight", 2), ("up_proj.weight", 1), ("gate_proj.bias", 1)):
        own, added = torch.cat([it[f"{EXPERTS}.{name}"] for it in parts], axis).split((320, 64), axis)
        assert torch.equal(own, whole[f"{EXPERTS}.{name}"])
        assert added.isfinite().all() if name == "up_proj.weight" else not added.any()


def test_a_small_card_takes_many_rows_in_frames_too_small_for_an_experts_whole_rows():
    graph = packed_graph(mixture(decoder(inner=2880, layers=1), experts=8), "mxfp4", router=None)
    layouts = solve(fuse(graph), target(graph, "l20", 32, pin={"page_bytes": 9216, "pages": 4})).by_batch[32]
    assert {
        name.endswith("of the step's experts")
        for it in layouts
        for name, own in it.tilings.items()
        if own and "down" in name
    } == {True}


def test_only_the_plugin_for_vllm_takes_it(graph):
    assert not declined_features(graph, GPT_OSS, ModelSpec("tiny"), 96) and engines_of(GPT_OSS) == ("vllm",)


def _turned_back(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * sin + low * cos), dim=-1)


def _halves(_, both):
    return torch.nn.functional.silu(both[..., :320]) * both[..., 320:]


def _lopsided(_, both):
    gate = both[..., ::2].clamp(max=7)
    return (both[..., 1::2].clamp(-6, 7) + 1) * (gate * (gate * 2).sigmoid())


NEAR_MISSES = {
    "gate and up in halves": (modeling_gpt_oss.GptOssExperts, "_apply_gate", _halves),
    "another lower limit": (modeling_gpt_oss.GptOssExperts, "_apply_gate", _lopsided),
    "no rotation": (modeling_gpt_oss, "_apply_rotary_emb", _turned_back),
}


@pytest.mark.parametrize("patch", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_what_only_looks_like_it_is_refused(patch, monkeypatch):
    monkeypatch.setattr(*patch)
    with pytest.raises(InputError, match="no op matches"):
        capture(GPT_OSS | {"num_hidden_layers": 1}, "bf16")
