"""A quantised model's plugin has a packed copy of its own, and shares the rest with the engine."""

from dataclasses import replace

import pytest
import torch

from adamk.errors import CheckError
from adamk.graph.quantised import own_copies
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.plugins.comparison import MAX_DISTANCE
from adamk.runtime.plugins.copies import CHECKED_EACH_STEP
from adamk.runtime.plugins.vllm import adapter
from adamk.scheduling.rows import Row
from adamk.spec import ModelSpec
from tests import vllm_stand_in
from tests.capture.harness import capture_folder, run_pass
from tests.plugins.samples import build, engine, plugin_of, write_checkpoint
from tests.quantised import write_gptq

PROMPT = [5] * 15 + [6, 7]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """GPTQ in activation order. The engine computes with the values that it stands for."""
    folder = tmp_path_factory.mktemp("gptq")
    values = write_gptq(write_checkpoint(folder), folder / "gptq", group=64)
    return build(folder, folder / "gptq", capture_folder(folder / "gptq").graph, values)


@pytest.fixture(scope="module")
def requested(tmp_path_factory):
    """A 16-bit checkpoint that only adamk quantises."""
    folder = tmp_path_factory.mktemp("w4a16")
    checkpoint = write_checkpoint(folder)
    model = ModelSpec("tiny", str(checkpoint), quantization="w4a16", head_quantization="w8a16")
    return build(folder, checkpoint, run_pass(model).graph)


@pytest.fixture
def repacked(monkeypatch):
    """As in the real engine, nothing has the name of a quantised matrix."""

    def named_parameters(model, **options):
        for name, parameter in torch.nn.Module.named_parameters(model, **options):
            yield name.replace("_proj.weight", "_proj.qweight"), parameter

    monkeypatch.setattr(vllm_stand_in.Qwen3ForCausalLM, "named_parameters", named_parameters)


def test_a_published_checkpoint_gives_the_engines_logits(published, repacked):
    with engine(published, ADAMK_STRICT="1") as runner:
        before = plugin_of(runner).share.kernel_steps
        runner.step({"a": PROMPT})
        torch.testing.assert_close(runner.step({"a": [8]})[0], published.logits([*PROMPT, 8]), atol=1e-3, rtol=0)
    plugin = plugin_of(runner)
    storages = {parameter.untyped_storage().data_ptr() for parameter in runner.model.parameters()}
    copied = [name for name, tensor in plugin.weights.items() if tensor.untyped_storage().data_ptr() not in storages]
    assert copied == own_copies(published.artifact.graph) and "model.embed_tokens.weight" not in copied
    assert plugin.share.kernel_steps == before + 1


def test_a_16_bit_engine_decodes_on_the_packed_copy(requested):
    with engine(requested, ADAMK_STRICT="1") as runner:
        texts = [3, 4, 5]
        logits = [runner.step({"a": [token]})[0] for token in texts][-1]  # A first token alone is a decode step, too.
    plugin, graph = plugin_of(runner), requested.artifact.graph
    cache = PagedCache(graph, 1, 16, "cpu", torch.float32)
    expected = Interpreter(graph, plugin.weights, cache).forward([Row(texts, 0, [0])])[0]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    exact = requested.logits(texts)
    assert (logits - exact).norm() / exact.norm() > MAX_DISTANCE, "A plain comparison would have passed, too."


def test_a_wrong_layout_still_shows_where_the_weights_differ(requested, monkeypatch):
    def swapped(caches, right=adapter.pool_of):
        return replace(right(caches), keys=right(caches).values, values=right(caches).keys)

    monkeypatch.setattr(adapter, "pool_of", swapped)
    with engine(requested) as runner:
        assert "does not match" in plugin_of(runner).declined


def test_a_16_bit_artifact_declines_a_quantised_engine(sample, repacked):
    with engine(sample) as runner:
        assert "Is it quantised, and the artifact not?" in plugin_of(runner).declined


def test_a_copy_that_would_go_stale_is_refused(requested):
    with engine(requested, lambda config: setattr(config.model_config, "enable_sleep_mode", True)) as runner:
        assert "sleep mode" in plugin_of(runner).declined and not plugin_of(runner).own
    with engine(requested) as runner, pytest.raises(CheckError, match="reloaded its weights"):
        runner.model.process_weights_after_loading()


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.qkv_proj.weight", "model.embed_tokens.weight"])
def test_a_write_to_a_copied_matrix_stops_the_engine_before_its_next_step(requested, name):
    """The table is read in place too, but the head is a quantised copy of it."""
    assert "lm_head.weight" not in requested.artifact.graph.tensors()
    with engine(requested) as runner:
        runner.step({"a": [5]})
        runner.model.get_parameter(name).data[3, 4] += 1
        for request in "bc":
            with pytest.raises(CheckError, match=f"{name} has changed"):
                runner.step({request: [5]})


def test_what_is_read_in_place_may_change_beside_a_copy(requested):
    with engine(requested) as runner:
        before = runner.step({"a": [5]})
        runner.model.model.norm.weight.data.neg_()
        assert torch.equal(runner.step({"b": [5]}), -before)


def test_an_address_that_was_taken_is_harmless_until_it_is_written_to(requested, caplog):
    with engine(requested) as runner:
        weight = runner.model.get_parameter("model.layers.0.mlp.down_proj.weight")
        weight.data_ptr()  # As an engine does to warm a kernel up.
        before = runner.step({"a": [5]})
        assert CHECKED_EACH_STEP not in caplog.messages
        outside = weight.numpy()
        assert torch.equal(runner.step({"b": [5]}), before) and CHECKED_EACH_STEP in caplog.messages
        outside[[0, 1]] = outside[[1, 0]]
        with pytest.raises(CheckError, match="has changed"):
            runner.step({"c": [5]})
