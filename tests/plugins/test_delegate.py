"""The binding layer and the vLLM adapter, under the stand-in."""

import gc
import json
import re
import subprocess
import sys
import time
import tomllib
import weakref
from dataclasses import replace
from math import inf
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace as Bag

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.errors import CheckError, InputError
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.plugins.comparison import Comparison
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.vllm import adapter
from tests import vllm_stand_in
from tests.plugins.samples import CONTEXT, engine, plugin_of

ROOT = Path(__file__).parents[2]


def assert_decodes(sample, runner):
    runner.step({"a": [5] * 15 + [6, 7]})
    torch.testing.assert_close(runner.step({"a": [8]})[0], sample.logits([5] * 15 + [6, 7, 8]), atol=1e-4, rtol=0)
    runner.finish("a")


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    order=st.sampled_from(sorted(vllm_stand_in.ORDERS)),
    lengths=st.lists(st.integers(1, CONTEXT - 2), min_size=1, max_size=4),
    random=st.randoms(use_true_random=False),
)
def test_any_batch_gets_the_logits_of_transformers(sample, order, lengths, random):
    texts = {row: [random.randrange(200) for _ in range(length + 2)] for row, length in enumerate(lengths)}
    with engine(sample, order=order) as runner:
        before = plugin_of(runner).share
        runner.step({row: text[:-2] for row, text in texts.items()})
        runner.step({row: text[-2:-1] for row, text in texts.items()})
        logits = runner.step({row: text[-1:] for row, text in reversed(texts.items())})
    expected = torch.stack([sample.logits(text) for text in reversed(texts.values())])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    share = plugin_of(runner).share
    kernel_steps, engine_steps = share.kernel_steps - before.kernel_steps, share.engine_steps - before.engine_steps
    # Two rows have a graph of the engine's own; three are padded to four. Prompts of one token are a decode step.
    prompts = max(lengths) == 1 and len(lengths) in (1, 4)
    assert (kernel_steps, engine_steps) == ((0, 3) if len(lengths) == 2 else (2 + prompts, 1 - prompts))


def test_no_weight_is_copied_and_no_old_pool_held(sample):
    with engine(sample) as runner:
        plugin, old = plugin_of(runner), weakref.ref(runner.pool.untyped_storage())
        runner.replace_cache(20)
        vllm_stand_in.CONTEXT.attn_metadata = None
        gc.collect()
        assert old() is None and len(plugin.comparisons) == 4
        assert_decodes(sample, runner)
    storages = {parameter.untyped_storage().data_ptr() for parameter in runner.model.parameters()}
    assert {view.untyped_storage().data_ptr() for view in plugin.weights.values()} == storages


def test_a_cache_that_loses_its_end_is_not_compared_again(sample):
    with engine(sample) as runner:
        plugin, runner.free = plugin_of(runner), [block for block in runner.free if block < 12]
        for attention in runner.model.attentions:
            attention.kv_cache = attention.kv_cache[:12]
        assert_decodes(sample, runner)
    assert (len(plugin.comparisons), plugin.report()["batch_sizes"]) == (2, [1, 4]) and plugin.share.kernel_steps > 4


def test_a_comparison_leaves_pages_in_use_as_they_were(sample):
    with engine(sample, ADAMK_COMPARE="1") as runner:
        runner.step({"a": [5] * 15 + [6, 7]})
        runner.sizes = []  # no graphs
        plugin_of(runner).start(*start_again(runner))
        logits = runner.step({"a": [8]})[0]
    torch.testing.assert_close(logits, sample.logits([5] * 15 + [6, 7, 8]), atol=1e-4, rtol=0)
    assert [check.longest for check in plugin_of(runner).comparisons[-2:]] == [25, 18]


def test_layers_that_differ_in_their_heads_need_each_heads_tokens_together():
    caches = [torch.zeros(3, 16, 2, 64).transpose(1, 2), torch.zeros(3, 16, 1, 128).transpose(1, 2)]
    with pytest.raises(InputError, match="VLLM_KV_CACHE_LAYOUT=LBHNC"):
        adapter.pool_of(caches)
    pool = adapter.pool_of(caches := [cache.contiguous() for cache in caches])
    for cache, keys, values in zip(caches, *pool.views(), strict=True):
        assert torch.equal(cache.normal_(), torch.cat((keys, values), -1))


def start_again(runner):
    host = adapter.Host(torch.device("cpu"), torch.float32, CONTEXT)
    return host, dict(runner.model.named_parameters())


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda config: setattr(attrgetter(owner)(config) if owner else config, name, value)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("parallel_config.tensor_parallel_size", 2, "tensor_parallel_size=2"),
        ("speculative_config", Bag(method="eagle3"), "speculative decoding other than"),
        ("speculative_config", Bag(method="ngram"), "speculation.draft=lookup"),
        ("lora_config", object(), "LoRA"),
        ("kv_transfer_config", object(), "KV connector"),
        ("cache_config.cache_dtype", "fp8", "quantised KV cache"),
        ("offload_config.uva.cpu_offload_gb", 4, "offloaded"),
        ("model_config.enable_prompt_embeds", True, "prompt embeddings"),
        ("model_config.supports_multimodal_inputs", True, "--language-model-only"),
        ("compilation_config.cudagraph_mode", vllm_stand_in.Mode.PIECEWISE, "FULL_DECODE_ONLY"),
        ("backend", "FLASHINFER", "--attention-backend FLASH_ATTN"),
        ("model_config.max_model_len", 64, "batch.max_context=64"),
        ("model_config.hf_config.rms_norm_eps", 1.1e-6, "'rms_norm_eps' is 1.1e-06, not 1e-06"),
    ],
)
def test_it_declines_once_with_the_reason(sample, caplog, path, value, reason):
    with engine(sample, setting(path, value)) as runner:
        assert_decodes(sample, runner)
    assert reason in plugin_of(runner).declined and plugin_of(runner).share.kernel_steps == 0
    assert sum(reason in message for message in caplog.messages) == 1
    with pytest.raises(CheckError, match="cannot take over"), engine(sample, setting(path, value), ADAMK_STRICT="1"):
        pass


@pytest.mark.parametrize(
    "wrong",
    [
        lambda pool: replace(pool, keys=pool.values, values=pool.keys),
        lambda pool: replace(pool, keys=pool.keys[::-1], values=pool.values[::-1]),
        lambda pool: replace(pool, strides=(pool.strides[0], 16 * 64, 64, 1)),
    ],
    ids=["keys for values", "layers reversed", "heads for tokens"],
)
def test_a_wrong_layout_is_refused(sample, monkeypatch, wrong):
    right = adapter.pool_of
    monkeypatch.setattr(adapter, "pool_of", lambda caches: wrong(right(caches)))
    with engine(sample) as runner:
        assert_decodes(sample, runner)
    assert "does not match the engine's own" in plugin_of(runner).declined


@pytest.mark.parametrize(
    ("distance", "rounding", "passes"),
    [(0.1, 0.04, True), (0.1, 0.03, False), (0.3, 0.5, False), (0.1, inf, False), (0.07, 0, True)],
)
def test_only_a_step_that_magnifies_rounding_may_differ_more(distance, rounding, passes):
    assert (not Comparison(1, 9, distance, 0, 0, False).given_rounding(rounding).faults) == passes


def test_a_small_error_that_rounding_does_not_explain_is_refused(sample, monkeypatch):
    right = vllm_stand_in.Qwen3ForCausalLM.compute_logits
    monkeypatch.setattr(vllm_stand_in.Qwen3ForCausalLM, "compute_logits", lambda *both: right(*both) / 1.1)
    with engine(sample, lambda config: setattr(config.model_config, "dtype", torch.bfloat16)) as runner:
        assert re.search(r"logits differ by 0\.(1|09)\d*\. Up to 0\.08 is", plugin_of(runner).declined)


@pytest.mark.parametrize(("order", "hints"), [("LBNHC", 1), ("LBHNC", 0)])
def test_a_slow_layout_gets_a_hint(sample, caplog, order, hints):
    with engine(sample, order=order):
        assert sum("VLLM_KV_CACHE_LAYOUT=LBHNC is faster" in message for message in caplog.messages) == hints


def test_another_version_is_left_alone(sample, caplog):
    with engine(sample, version="0.351.0") as runner:
        assert not hasattr(runner.model, "adamk")
    assert "written for vLLM 0.35, and this is 0.351.0" in caplog.text
    with pytest.raises(CheckError, match=r"0\.36"), engine(sample, version="0.36.0", ADAMK_STRICT="1"):
        pass


def test_a_row_with_one_infinite_logit_gets_nan_for_all_and_the_others_go_on(sample, monkeypatch):
    """vLLM counts only NaN, and only after a grammar has masked some logits."""
    with engine(sample) as runner:
        runner.step({name: [5, 6, 7] for name in "abc"})
        right = Interpreter.forward
        monkeypatch.setattr(
            Interpreter,
            "forward",
            lambda *both: right(*both).index_put((torch.tensor(1), torch.tensor(9)), torch.tensor(inf)),
        )
        logits = runner.step({name: [8] for name in "abc"})
        monkeypatch.undo()
        assert logits[1].isnan().all() and plugin_of(runner).report()["failure"] is None
        torch.testing.assert_close(logits[::2], sample.logits([5, 6, 7, 8]).expand(2, -1), atol=1e-4, rtol=0)
        runner.finish("a")
        assert_decodes(sample, runner)


def test_a_fault_stops_the_engine(sample):
    with engine(sample) as runner:
        runner.step({"a": [5, 6, 7]})
        with pytest.raises(CheckError, match="token is out of range"):
            runner.step({"a": [203]})


def test_the_report_follows_the_steps_and_the_delegate_is_logged_once(sample, tmp_path, caplog):
    file = tmp_path / "report.json"
    with engine(sample, ADAMK_REPORT=str(file)) as runner:
        runner.replace_cache(20)
        assert_decodes(sample, runner)
        expected, deadline = plugin_of(runner).report(), time.monotonic() + 30
        while json.loads(file.read_text()) != expected and time.monotonic() < deadline:
            time.sleep(0.1)
    assert json.loads(file.read_text()) == expected and expected["batch_sizes"] == [1, 4]
    assert sum("takes over vLLM's decode-only batches of 1, 4" in message for message in caplog.messages) == 1


def test_the_entry_point_imports_nothing_until_asked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"]["vllm.general_plugins"]["adamk"].split(":")
    code = f"import sys, {module}; {module}.{function}(); print(*(name for name in sys.modules if 'adamk' in name))"
    output = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env={}, capture_output=True, text=True, check=True)
    assert {name for name in output.stdout.split() if name.startswith("adamk")} == {"adamk", "adamk.version", module}


def test_a_switch_must_be_on_or_off():
    assert Settings.from_environment({"ADAMK_STRICT": "1"}) is None
    with pytest.raises(InputError, match="ADAMK_STRICT is `maybe`"):
        Settings.from_environment({"ADAMK_ARTIFACT": "x", "ADAMK_STRICT": "maybe"})
