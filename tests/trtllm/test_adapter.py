"""The TensorRT-LLM adapter against the stand-in, which is not the engine. On a CPU the graph plays the kernel."""

import json
import logging
import random
import sys
from contextlib import nullcontext
from itertools import chain

import pytest
import torch

from adamk.errors import CheckError, UnavailableError
from adamk.runtime.plugins import comparison
from adamk.runtime.plugins import delegate as binding
from adamk.runtime.plugins.counters import Share
from adamk.runtime.plugins.reporting import NOT_FINITE
from adamk.runtime.plugins.trtllm import install
from adamk.runtime.plugins.trtllm.launch import launch
from adamk.spec import SpeculationSpec
from tests.plugins.packed_copies import reading_copies
from tests.trtllm.samples import FLOAT32

PROMPTS = [[5, 6, 7], list(range(20, 35)), [9], list(range(40, 70)), [3, 4]]


def start(trtllm, model, cache=None, **options):
    installed = install(model.artifact.path) | FLOAT32
    installed["kv_cache_config"] |= cache or {}
    llm = trtllm.LLM(model.checkpoint, device="cpu", **installed | options)
    return llm, llm.model.adamk.delegate


def generate(trtllm, llm, prompts, count):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, trtllm.SamplingParams(max_tokens=count))]


def path_of(delegate, step):
    """Which path one step takes."""
    before = delegate.share
    step()
    kernel, engine = (
        delegate.share.kernel_steps - before.kernel_steps,
        delegate.share.engine_steps - before.engine_steps,
    )
    return {(1, 0): "kernel", (0, 1): "engine"}[kernel, engine]


@pytest.mark.parametrize(
    ("family", "version2", "graphs"),
    [
        ("llama3", False, True),
        ("llama3", True, False),
        ("qwen2", True, True),
        ("qwen3", False, False),
        ("phi3", True, True),
        ("mixtral", True, True),
        ("qwen3-moe", False, True),
        ("qwen2-moe", True, False),
        ("glm", False, True),
        ("nemotron", True, True),
    ],
)
def test_logits_match_transformers_as_requests_come_and_go(trtllm, built, family, version2, graphs):
    model, choose = built(family), random.Random(0)
    options = {} if graphs else {"cuda_graph_config": None}
    llm, delegate = start(trtllm, model, {"use_kv_cache_manager_v2": version2}, **options)
    warm, rows, expected = delegate.share, {}, {"kernel": 0, "engine": 0}
    for step in range(45):
        batch = {request: choose.choices(range(203), k=1) for request in rows}
        if not rows or (len(rows) < 4 and step < 25 and choose.random() < 0.6):
            batch[step] = choose.choices(range(203), k=choose.choice([1, 14, 16, 30]))
        one_token_each = all(len(tokens) == 1 for tokens in batch.values())
        taken = one_token_each if graphs else len(batch) == len(rows) and len(batch) in (1, 4)
        expected["kernel" if taken else "engine"] += 1
        for (request, tokens), logits in zip(batch.items(), llm.engine.step(batch), strict=True):
            rows[request] = rows.get(request, []) + tokens
            torch.testing.assert_close(logits, model.logits(rows[request]), atol=1e-4, rtol=0)
            if len(rows[request]) == model.artifact.max_context or choose.random() < (0.05 if step < 25 else 0.3):
                llm.engine.finish(request)
                del rows[request]
    assert delegate.share == Share(warm.kernel_steps + expected["kernel"], warm.engine_steps + expected["engine"])
    assert min(expected.values()) > 5 and delegate.report()["batch_sizes"] == [1, 4]


def test_a_row_decodes_up_to_the_engines_limit(trtllm, built):
    model = built()
    llm, delegate = start(trtllm, model)
    tokens = list(range(llm.engine.manager.max_seq_len))
    assert len(tokens) == model.artifact.max_context
    llm.engine.step({0: tokens[:-1]})
    torch.testing.assert_close(llm.engine.step({0: tokens[-1:]})[0], model.logits(tokens), atol=1e-4, rtol=0)
    assert delegate.declined is None


def test_a_manager_with_longer_rows_than_the_option_is_declined(trtllm, built):
    from tensorrt_llm._torch.kv_cache import KVCacheManagerV2

    def manager(*arguments):
        *first, longest, window = arguments
        return KVCacheManagerV2(*first, longest + 1, window)

    assert "batch.max_context=49" in start(trtllm, built(), manager=manager)[1].declined


def test_a_prompts_last_token_runs_on_the_kernel_over_pages_that_were_never_written(trtllm, built):
    model = built()
    llm, delegate = start(trtllm, model)
    texts = {"a": [5, 6, 7]}
    llm.engine.step(texts)
    for batch in ({"b": [9]}, {"a": [8], "c": [4], "b": [3]}, {"c": [2]}):
        before = delegate.share
        for (request, tokens), logits in zip(batch.items(), llm.engine.step(batch), strict=True):
            texts[request] = texts.get(request, []) + tokens
            torch.testing.assert_close(logits, model.logits(texts[request]), atol=1e-4, rtol=0)
        assert delegate.share == Share(before.kernel_steps + 1, before.engine_steps)


def test_weights_and_pages_are_the_engines_own(trtllm, built, monkeypatch):
    bound, bind = [], binding.bind_kernel
    monkeypatch.setattr(binding, "bind_kernel", lambda *given, **more: bound.append(given) or bind(*given, **more))
    llm, _ = start(trtllm, built("qwen2"))
    *_, weights, pool = bound[-1]
    owned = {parameter.untyped_storage().data_ptr() for parameter in llm.model.parameters()}
    assert {weight.untyped_storage().data_ptr() for weight in weights.values()} == owned
    assert pool.keys[0].data_ptr() == llm.engine.manager.pool.data_ptr()


def test_a_new_cache_is_bound_and_compared_again_and_the_start_is_logged_once(trtllm, built, caplog):
    model = built()
    with caplog.at_level(logging.INFO, "adamk.plugin"):
        llm, delegate = start(trtllm, model)
        compared = len(delegate.comparisons)
        llm.replace_cache(spare_blocks=3)  # It fails if the old pool is still held.
    assert [comparison.batch for comparison in delegate.comparisons[compared:]] == [4, 1]
    assert sum("takes over" in message for message in caplog.messages) == 1
    assert generate(trtllm, llm, PROMPTS, 5) == [model.greedy(prompt, 5) for prompt in PROMPTS]
    assert delegate.declined is None


def test_weights_reloaded_in_place_keep_the_kernels_that_graphs_hold(trtllm, built, monkeypatch):
    llm, delegate = start(trtllm, built())
    monkeypatch.setattr(binding, "bind_kernel", None)
    llm.model.post_load_weights()
    llm.engine.step({0: [1, 2]})
    assert path_of(delegate, lambda: llm.engine.step({0: [3]})) == "kernel"


def test_a_packed_copy_is_loaded_once_before_any_cache_and_never_left_stale(trtllm, built, monkeypatch):
    from tensorrt_llm._torch.kv_cache import KVCacheManager

    model, events, load = built(quantization="w8a16"), [], binding.load_own_copies

    def manager(*arguments):
        events.append("cache")
        return KVCacheManager(*arguments)

    monkeypatch.setattr(binding, "load_own_copies", lambda *given: events.append(given[1]) or load(*given))
    llm, delegate = start(trtllm, model, manager=manager)
    assert events == [str(model.checkpoint), "cache", "cache"] and delegate.declined is None
    llm.engine.step({0: PROMPTS[1]})
    logits, exact = llm.engine.step({0: [3]})[0], model.logits([*PROMPTS[1], 3])
    assert 1e-3 < (logits - exact).norm() / exact.norm() < 0.04  # 8-bit weights, and not the engine's
    with pytest.raises(CheckError, match="stale"):
        llm.model.post_load_weights()


def test_batches_that_the_kernel_cannot_serve_go_to_the_engine(trtllm, built):
    llm, delegate = start(trtllm, built(), cuda_graph_config=None)
    engine = llm.engine

    def path(batch, **inputs):
        engine.extra_inputs = inputs
        return path_of(delegate, lambda: engine.step(batch))

    assert path({0: [1]}) == "engine"  # a prompt of one token
    assert path({0: [2]}) == path({0: [2]}, lora_params={}, return_context_logits=True) == "kernel"
    assert path({0: [2], 1: [3], 2: [4], 3: [5]}) == "engine"  # mixed
    assert path({0: [2], 1: [3], 2: [4], 3: [5]}) == "kernel"
    assert path({0: [2], 1: [3]}) == "engine"  # not compiled
    assert path({0: [2]}, inputs_embeds=torch.ones(1, 64)) == "engine"
    assert path({0: [2]}, lora_params={0: {}}) == path({0: [2]}, spec_metadata=object()) == "engine"
    assert delegate.declined is None


@pytest.mark.parametrize("graphs", [True, False])
def test_logits_that_are_not_finite_fail_their_request_alone(trtllm, built, graphs):
    """The second prompt fails on the engine's path. The third fails on the kernel's, at its second step."""
    model = built("llama2")
    llm, delegate = start(trtllm, model, **{} if graphs else {"cuda_graph_config": None})
    good = [PROMPTS[0], PROMPTS[4]]
    late = model.greedy(PROMPTS[1], 3)
    expected = [model.greedy(prompt, 8) for prompt in good]
    assert late[2] not in [*late[:2], *PROMPTS[1], *chain(*good, *expected)]
    generate(trtllm, llm, PROMPTS[:4], 6)  # Every size is compared while the weights are sound.
    llm.model.model.embed_tokens.weight[late[2]] = torch.nan
    before, sampling = delegate.share, trtllm.SamplingParams(max_tokens=8)
    results = llm.generate([good[0], [5, late[2], 6], PROMPTS[1], good[1]], sampling)
    results += llm.generate([PROMPTS[1]], sampling)
    assert [result.outputs[0].token_ids for result in results] == [expected[0], [], late, expected[1], late]
    assert [result.error for result in results] == [None, NOT_FINITE, NOT_FINITE, None, NOT_FINITE]
    assert delegate.declined is None and delegate.share.kernel_steps > before.kernel_steps


@pytest.mark.parametrize(
    ("options", "sizes"), [({"speculation": SpeculationSpec("lookup", tokens=5)}, [6, 24]), ({"chain_rows": 24}, [24])]
)
def test_short_prompts_run_on_the_kernel_beside_decoding_rows(trtllm, built, monkeypatch, options, sizes):
    monkeypatch.setenv("ADAMK_COMPARE", "1")
    model = built(**options)
    llm, delegate = start(trtllm, model, cuda_graph_config=None)
    texts = {}
    for batch, path in (
        ({"a": [5, 6, 7]}, "kernel"),
        ({"b": list(range(30)), "a": [8]}, "engine"),
        ({"a": [9], "c": list(range(40, 59)), "b": [3], "d": [1, 2]}, "kernel"),  # c crosses a page's edge
        ({"a": [1], "b": [2, 3, 4], "c": [3]}, "kernel"),  # so does b's next chunk
        ({"a": [1], "b": [2], "c": [3]}, "engine"),
    ):
        found = []
        assert path_of(delegate, lambda batch=batch, found=found: found.extend(llm.engine.step(batch))) == path
        for (request, tokens), logits in zip(batch.items(), found, strict=True):
            texts[request] = texts.get(request, []) + tokens
            torch.testing.assert_close(logits, model.logits(texts[request]), atol=1e-4, rtol=0)
    assert delegate.report()["chain_sizes"] == sizes and delegate.declined is None


def test_a_failed_step_stops_the_engine(trtllm, built):
    llm, _ = start(trtllm, built())
    llm.engine.step({0: [1, 2]})
    with pytest.raises(CheckError, match="token"):
        llm.engine.step({0: [203]})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tensor_parallel_size": 2}, "tensor parallelism of 2"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism of 2"),
        ({"context_parallel_size": 2}, "context parallelism of 2"),
        ({"attn_backend": "FLASHINFER"}, "attn_backend is FLASHINFER"),
        ({"cache": {"dtype": "fp8"}}, "quantised (FP8)"),
        ({"speculative_config": {}}, "speculative_config"),
        ({"lora_config": {}}, "lora_config"),
        ({"sparse_attention_config": {}}, "sparse_attention_config"),
        ({"torch_compile_config": {}}, "torch.compile"),
        ({"torch_compile_config": {"compile_only_piecewise_graphs": True}}, "torch.compile"),
        ({"max_beam_width": 2}, "2 beams"),
        ({"max_seq_len": 49}, "sequences of 49 tokens"),
        ({"cache": {"tokens_per_block": 32}}, "hold 32 tokens"),
        ({"cache": {"max_attention_window": [32]}}, "max_attention_window"),
    ],
)
def test_a_set_up_is_declined_at_start_up_and_the_engine_serves_alone(trtllm, built, caplog, options, reason):
    model = built()
    with torch.compiler.set_stance("force_eager"):
        llm, delegate = start(trtllm, model, **options)
        assert reason in delegate.declined and sum(reason in message for message in caplog.messages) == 1
        assert generate(trtllm, llm, PROMPTS[:1], 3) == [model.greedy(PROMPTS[0], 3)]
    assert delegate.share.kernel_steps == 0


@pytest.mark.parametrize(
    ("version", "known"),
    [("1.3.0rc27", True), ("1.4.0", True), ("1.2.1", False), ("1.30.0", False), ("2.3", False), ("dev", False)],
)
def test_an_unknown_version_is_declined(trtllm, built, version, known):
    trtllm.__version__ = version
    _, delegate = start(trtllm, built(), cuda_graph_config=None)
    assert delegate.declined is None if known else f"TensorRT-LLM {version}," in delegate.declined


def test_a_window_within_the_context_is_declined(trtllm, built):
    assert "batch.max_context=8" in start(trtllm, built("mistral"))[1].declined


def test_another_model_of_the_same_shape_is_declined(trtllm, built, tmp_path):
    model = built()
    config = json.loads((model.checkpoint / "config.json").read_text()) | {"rms_norm_eps": 1e-3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = trtllm.LLM(tmp_path, "cpu", model.reference.state_dict(), **install(model.artifact))
    assert "rms_norm_eps" in llm.model.adamk.delegate.declined


def test_strict_stops_the_engine_instead(trtllm, built, monkeypatch):
    monkeypatch.setenv("ADAMK_STRICT", "1")
    with pytest.raises(CheckError, match="2 beams"):
        start(trtllm, built(), max_beam_width=2)


def test_strict_goes_on_stopping_an_engine_that_catches_the_error(trtllm, built, monkeypatch):
    monkeypatch.setenv("ADAMK_STRICT", "1")
    llm, _ = start(trtllm, built(), cuda_graph_config=None)
    llm.model.model.frequencies = llm.model.model.frequencies * 2
    llm.engine.step({0: list(range(20))})
    for _ in range(2):
        with pytest.raises(CheckError, match="written keys differ"):
            llm.engine.step({0: [3]})


def wrong_layouts():
    from tensorrt_llm._torch.kv_cache import KVCacheManager

    class TokensBeforeHeads(KVCacheManager):
        def element(self, head, slot, column):
            heads, _, columns = self.page_shape
            return (slot * heads + head) * columns + column

    class ColumnsBeforeTokens(KVCacheManager):
        def element(self, head, slot, column):
            _, slots, columns = self.page_shape
            return (head * columns + column) * slots + slot

    class InterleavedColumns(KVCacheManager):
        def element(self, head, slot, column):
            half = self.page_shape[2] // 2
            return super().element(head, slot, column % half * 2 + column // half)

    class BuffersElsewhere(KVCacheManager):
        def get_buffers(self, layer_idx, kv_layout="NHD"):
            return super().get_buffers(1 - layer_idx, kv_layout)

    class NoLayoutArgument(KVCacheManager):
        def get_buffers(self, layer_idx):
            return super().get_buffers(layer_idx)

    return {kind.__name__: kind for kind in KVCacheManager.__subclasses__()}


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("TokensBeforeHeads", "does not match the engine's own"),
        ("ColumnsBeforeTokens", "does not match the engine's own"),
        ("InterleavedColumns", "does not match the engine's own"),
        ("BuffersElsewhere", "not where the plugin expects"),
        ("NoLayoutArgument", "not built as the plugin expects"),
    ],
)
def test_a_wrong_layout_is_caught_before_any_step_is_taken(trtllm, built, layout, reason):
    model = built()
    llm, delegate = start(trtllm, model, manager=wrong_layouts()[layout])
    assert reason in delegate.declined and delegate.share.kernel_steps == 0
    assert generate(trtllm, llm, PROMPTS[:2], 3) == [model.greedy(prompt, 3) for prompt in PROMPTS[:2]]


def test_without_the_comparison_a_wrong_layout_gives_wrong_tokens(trtllm, built, monkeypatch):
    monkeypatch.setattr(binding.Delegate, "_compare", lambda *_, **__: True)
    model = built()
    llm, delegate = start(trtllm, model, manager=wrong_layouts()["InterleavedColumns"])
    assert delegate.declined is None
    assert generate(trtllm, llm, PROMPTS[1:2], 8) != [model.greedy(PROMPTS[1], 8)]


def test_a_warm_up_at_position_0_proves_nothing(trtllm, built):
    llm, delegate = start(trtllm, built(), cuda_graph_config=None)
    assert delegate.comparisons == []
    llm.model.model.frequencies = llm.model.model.frequencies * 2
    llm.engine.step({0: list(range(20))})
    assert path_of(delegate, lambda: llm.engine.step({0: [3]})) == "engine"
    assert "written keys differ" in delegate.declined


def test_several_pools_are_declined(trtllm, built):
    llm, delegate = start(trtllm, built(), cuda_graph_config=None)
    llm.engine.manager.kv_cache_pool_mapping[1, 0] = 1
    llm.model.post_load_weights()
    with pytest.raises(IndexError):  # The stand-in's own attention has only one.
        llm.engine.step({0: [1, 2]})
    assert "several pools" in delegate.declined


@pytest.mark.parametrize(
    ("case", "reason"),
    [("another model", "does not serve Gemma2ForCausalLM"), ("moved", "not built as"), ("replaced", "has replaced")],
)
def test_a_class_that_cannot_be_extended_is_declined_before_the_engine_starts(
    trtllm, built, monkeypatch, tmp_path, case, reason
):
    from tensorrt_llm._torch.models.modeling_utils import export_external_model_modules, register_auto_model

    artifact = built().artifact
    if case == "another model":
        monkeypatch.setitem(artifact.model_config, "architectures", ["Gemma2ForCausalLM"])
    elif case == "moved":
        sys.modules["tensorrt_llm._torch.models.modeling_llama"] = None
    else:
        register_auto_model("LlamaForCausalLM")(type("Own", (), {}))
    before = export_external_model_modules()
    monkeypatch.setenv("ADAMK_REPORT", str(tmp_path / "report"))
    install(artifact)
    assert reason in json.loads((tmp_path / "report").read_text())["declined"]
    assert export_external_model_modules() == before
    monkeypatch.setenv("ADAMK_STRICT", "1")
    with pytest.raises(CheckError, match=reason):
        install(artifact)


def test_without_the_engine_the_error_says_how_to_install_it(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(UnavailableError, match="NVIDIA's container"):
        install(built().artifact)


@pytest.mark.parametrize("plugin", [False, True])
def test_the_launcher_loads_the_plugin_only_when_asked(trtllm, built, monkeypatch, tmp_path, plugin):
    model, report = built(), tmp_path / "report.json"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, text in {"ARTIFACT": str(model.artifact.path) * plugin, "REPORT": str(report), "COMPARE": "1"}.items():
        monkeypatch.setenv(f"ADAMK_{name}", text)
    with launch(model.artifact, str(model.checkpoint), graphs=False) as launched:
        assert [len(tokens) for tokens in launched.generate(PROMPTS[:1], 4)] == [4]
    assert report.exists() == plugin
    if plugin:
        written = json.loads(report.read_text())
        assert written["declined"] is None and len(written["comparisons"]) == 4  # the first, and each of 3 steps


def change_routers(monkeypatch, change):
    """Of the engine. `change` takes a layer's scores, and gives others."""
    from tensorrt_llm._torch.models.stock import MoE

    def start_changed(module, config, real=MoE.__init__):
        real(module, config)
        module.gate.register_forward_hook(lambda _, __, scores: change(scores))

    monkeypatch.setattr(MoE, "__init__", start_changed)


def test_a_mixtures_near_ties_may_fall_either_way(trtllm, built, monkeypatch):
    def tipped(scores):
        """The first expert that is left out overtakes the last chosen, wherever they lie close together."""
        values, experts = scores.topk(4)
        gap = values[:, 2:3] - values[:, 3:]
        near = gap < 0.1 * scores.std(-1, keepdim=True)
        return scores.scatter_add(1, experts[:, 3:], near * (gap + 1e-4))

    def compare(*arguments, real=comparison.compare):
        distances.extend(row.logits for row in real(*arguments))
        return real(*arguments)

    distances = []
    change_routers(monkeypatch, tipped)
    monkeypatch.setattr(comparison, "compare", compare)
    monkeypatch.setattr(comparison, "_HISTORIES", 1)
    monkeypatch.setenv("ADAMK_COMPARE", "1")
    llm, delegate = start(trtllm, built("qwen3-moe"), cuda_graph_config=None)
    generate(trtllm, llm, PROMPTS[:1], 16)
    assert delegate.declined is None and max(distances) > comparison.MAX_DISTANCE
    assert {each.allowed for each in delegate.comparisons} == {comparison.MAX_DISTANCE}


def test_a_mixture_that_chooses_other_experts_is_declined(trtllm, built, monkeypatch):
    change_routers(monkeypatch, torch.neg)
    assert "That is no near-tie" in start(trtllm, built("mixtral"))[1].declined


@pytest.mark.parametrize(("histories", "taken"), [(3, True), (4, False)])
def test_a_mixture_is_held_to_a_dense_models_bound_on_one_of_four_histories(
    trtllm, built, monkeypatch, histories, taken
):
    from tensorrt_llm._torch.models.stock import DecoderModel

    def history(*arguments, real=comparison.seeded_history):
        seeds.append(arguments[-1])
        return real(*arguments)

    def forward(*arguments, real=DecoderModel.forward):
        return real(*arguments) / (1.1 if len(seeds) <= histories else 1)

    seeds = []
    monkeypatch.setattr(comparison, "seeded_history", history)
    monkeypatch.setattr(DecoderModel, "forward", forward)
    _, delegate = start(trtllm, built("mixtral"))
    assert seeds[:4] == [0, 1, 2, 3]
    assert delegate.declined is None if taken else "logits differ by 0.1. Up to 0.08 is" in delegate.declined


def test_a_write_into_a_parameter_is_seen_before_a_replay(trtllm, built):
    with reading_copies():
        llm, delegate = start(trtllm, model := built())
        assert generate(trtllm, llm, PROMPTS[:1], 5) == [model.greedy(PROMPTS[0], 5)] and delegate.copies
        llm.model.lm_head.weight.data[7:].zero_()
        llm.model.lm_head.weight.data[1].copy_(-llm.model.lm_head.weight[0])
        delegate.reading_weights = nullcontext  # A real replay does not call the model.
        assert max(generate(trtllm, llm, PROMPTS[:1], 5)[0]) < 7 and not delegate.copies
