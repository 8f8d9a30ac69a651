"""Runs in vLLM's environment: `python -m tests.vllm_engine.driver JOBS.json RESULTS.json`, an engine for each job."""

import json
import os
import sys
import traceback
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from adamk.artifact.store import open_artifact
from adamk.artifact.vllm import engine_options
from adamk.errors import CheckError
from adamk.runtime.device import megakernel
from adamk.runtime.plugins import comparison, delegate
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.vllm import adapter, hybrids, models
from adamk.runtime.plugins.vllm.checks import check_rope
from tests.plugins.packed_copies import reading_copies
from tests.vllm_engine import interfaces, shim


def swapped(caches, pool_of=adapter.pool_of):
    pool = pool_of(caches)
    return replace(pool, keys=pool.values, values=pool.keys)


def reversed_layers(hybrid, caches, blocks, states=hybrids.Hybrid._states):
    return states(hybrid, caches[::-1], blocks.flip(0))


def continued(engine, results, settings):
    """Each request again, from its last token but three. Gives the tokens that were cached, and the replies."""
    prompts = [{"prompt_token_ids": [*it.prompt_token_ids, *it.outputs[0].token_ids[:-3]]} for it in results]
    again = engine.generate(prompts, settings, use_tqdm=False)
    return [(it.num_cached_tokens, [place.popitem()[1].logprob for place in it.outputs[0].logprobs]) for it in again]


def exposed_by_a_breakable_graph(model):
    """On a GPU its replay skips `forward`, and Triton takes the addresses of the recurrent layers' weights."""
    model.adamk.expect(None, made_up=False)
    for name, weight in model.named_parameters():
        if "conv1d" in name:
            weight.data_ptr()
    model.compute_logits(weight.new_zeros((1, weight.shape[-1])))
    model.adamk.expect(None, made_up=False)
    return sorted(model.adamk.delegate._originals.exposed)


def following(trial, kernel, pool, ours, _, seeded, recorder):
    def required(*arguments, real=comparison.recorded_choices):
        choices = real(*arguments)
        assert choices is not None
        return choices

    with patch.object(comparison, "recorded_choices", required):
        return comparison.run_trial(trial, kernel, pool, ours, ours, seeded, recorder)


def as_on_a_gpu(artifact, info, weights, cache, copies, real=delegate.bind_kernel):
    """The megakernel's checks of types, strides and alignment, which the graph in its place does without."""
    megakernel.bind(replace(info, pointers=()), artifact.graph, weights, cache.keys, cache.values, {}, cache.recurrent)
    return real(artifact, info, weights, cache, copies=copies)


def run(job):
    import vllm

    vllm.plugins.plugins_loaded = False  # Each job loads the entry points, as a new process would.
    with ExitStack() as stack:
        if job.get("asked", True):
            stack.enter_context(patch.dict(os.environ, ADAMK_ARTIFACT=job["artifact"]))
        stack.enter_context(
            patch.dict(os.environ, {f"ADAMK_{name.upper()}": "1" for name in ("strict", "compare") if name in job})
        )
        if name := job.get("unextended"):
            stack.enter_context(patch.dict(models.STOCK))
            stack.enter_context(patch.dict(vllm.ModelRegistry.models))
            vllm.ModelRegistry.register_model(name, f"{models.STOCK.pop(name)}:{name}")
        if longest := job.get("rope_to"):  # As for an artifact with a longer context.
            stack.enter_context(patch.object(adapter, "check_rope", lambda *given: check_rope(*given[:2], longest)))
        if job.get("swap_keys_and_values"):
            stack.enter_context(patch.object(adapter, "pool_of", swapped))
        if job.get("reverse_states"):
            stack.enter_context(patch.object(hybrids.Hybrid, "_states", reversed_layers))
        if job.get("skip_comparison"):
            stack.enter_context(patch.object(Delegate, "_compare", lambda *_, **__: True))
        if job.get("always_follow"):  # As if every comparison had met a near-tie.
            stack.enter_context(patch.object(delegate, "run_trial", following))
        if "dtype" not in job["options"]:
            stack.enter_context(patch.object(delegate, "bind_kernel", as_on_a_gpu))
        if job.get("packed"):
            stack.enter_context(reading_copies())
        options = engine_options(open_artifact(job["artifact"])) | job["options"]
        stack.callback(lambda: vllm.model_executor.model_loader.utils._MODEL_ARCH_BY_HASH.clear())
        try:
            engine = vllm.LLM(job["model"], skip_tokenizer_init=True, **options)
        except CheckError as error:
            return {"stopped": str(error)}
        stack.callback(engine.llm_engine.engine_core.shutdown)
        greedy = {"temperature": 0, "ignore_eos": True, "prompt_logprobs": 0, "logprobs": 0, "detokenize": False}
        settings = [vllm.SamplingParams(max_tokens=count, **greedy) for count in job["tokens"]]
        prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
        results = engine.generate(prompts, settings, use_tqdm=False)
        (model,) = engine.apply_model(lambda model: model)
        before = describe(model)
        if job.get("continued"):
            last = vllm.SamplingParams(max_tokens=3, **greedy | {"prompt_logprobs": None})
            before["report"] |= {"continued": continued(engine, results, last)}
        if job.get("breakable"):
            before["report"] |= {"exposed": exposed_by_a_breakable_graph(model)}
        if "negate" in job:
            weight = model.get_parameter(job["negate"])
            engine.collective_rpc(lambda _: weight.data.copy_(-weight))
            try:
                results = engine.generate(prompts, settings, use_tqdm=False)
            except CheckError as error:
                return {"stopped": str(error)}
        return describe(model) | {
            "before": before["report"],
            "tokens": [list(result.outputs[0].token_ids) for result in results],
            "logprobs": [logprobs_of(result) for result in results],
        }


def logprobs_of(result):
    """Of each token but the prompt's first."""
    places = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [entry.logprob for place in places for entry in place.values()]


def describe(model):
    if not hasattr(model, "adamk"):
        return {"report": None}
    plugin = model.adamk.delegate
    engines = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    copied = [name for name, view in plugin.weights.items() if view.untyped_storage().data_ptr() not in engines]
    return {"report": plugin.report(), "copied": copied, "model_class": type(model).__name__}


if __name__ == "__main__":
    shim.install()
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = interfaces.check(job["words"]) if "words" in job else run(job)
        except Exception:  # Each engine's hook would put one more prefix on every line.
            sys.exit(f"{traceback.format_exc()}in the job {name}")
    Path(sys.argv[2]).write_text(json.dumps(results))
