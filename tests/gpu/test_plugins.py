"""The kernel under both adapters' code, in CUDA graphs, over each engine's layout. `-rP` shows the distances.

The engines are stand-ins. The `cpu` cases run the same steps with the kernel on the emulator, and with no graphs.
"""

import gc
import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from random import Random
from types import SimpleNamespace as Bag

import pytest
import torch

import adamk
from adamk import vllm_plugin
from adamk.artifact.artifact import Artifact
from adamk.artifact.store import open_artifact
from adamk.measure.reference import distance
from adamk.passes.codegen.build import describe
from adamk.passes.codegen.program import generate
from adamk.runtime.plugins import delegate, trtllm
from adamk.runtime.weights.given import random_weights
from adamk.spec import SpeculationSpec, Target
from adamk.verify.logits import MAX_RATIO
from adamk.verify.upstream import Upstream
from tests import trtllm_stand_in, vllm_stand_in
from tests.emulator import EmulatedKernel, compile_for_host
from tests.kernels.rig import card, schedules_of
from tests.models import FAMILIES, save_tiny
from tests.quantised import write_gptq
from tests.serving.helper_rig import helpers_for
from tests.trtllm import samples

SIZES = (1, 4)
CONFIG = FAMILIES["qwen3"] | {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 3, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32003, "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}  # fmt: skip
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
ENGINES = ("trtllm-v1", "vllm-LBHNC", "trtllm-v2", "vllm-LBNHC")


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    folder: Path
    """It has config.json."""
    device: str
    edges: tuple[int, int]
    """Lengths for rows to grow past: on a GPU, the first is the end of a range of contexts."""

    values: dict | None = None
    """What a quantised checkpoint stands for."""

    @property
    def weights(self):
        """The engine's."""
        if self.values is None:
            return random_weights(self.artifact.graph, self.device)
        return {name: tensor.to(self.device, torch.bfloat16) for name, tensor in self.values.items()}


def build_for(gpu, folder, quantised=False, packing="none"):
    values = None
    if quantised:
        values = write_gptq(save_tiny(folder / "plain", CONFIG), folder := folder / "gptq")
    else:
        (folder / "config.json").write_text(json.dumps(CONFIG))
    overrides = (f"model.source={folder}", f"batch.sizes={list(SIZES)}", "batch.max_context=2048")
    overrides += ("speculation.draft=lookup", "speculation.tokens=1", f"model.packing={packing}")
    artifact = adamk.build(*overrides, *gpu, out=folder / "out").artifact
    ends = sorted({variant.context for variant in artifact.plan.variants})
    assert len(ends) >= 2, "The kernels must have ranges of contexts to choose among."
    return Built(artifact, folder, "cuda", (ends[0], max(ends[-2], 2 * ends[0])), values)


@pytest.fixture(scope="module")
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    if request.param != "cpu":
        gpu = [f"gpu.{name}={value}" for name, value in asdict(card("cuda")).items()]
        yield build_for(gpu, folder, request.param == "cuda-gptq", "lossless" if request.param == "cuda" else "none")
        return
    sample = samples.build(folder, "qwen3", SIZES, max_context=48, speculation=SpeculationSpec("lookup", tokens=1))
    graph = sample.artifact.graph
    helpers = helpers_for(graph, "cpu")

    @cache
    def compiled(batch):
        target = Target(card("cpu"), graph.dtype, (batch,), 48, sample.artifact.page_tokens)
        target = replace(target, tree_rows=(batch,) * (batch not in SIZES))
        schedules = schedules_of(graph, target)
        program = generate(graph, schedules, target, False)
        return describe(schedules, program, target, registers=0), compile_for_host(program)

    def emulated(artifact, info, weights, cache, copies):
        return EmulatedKernel(*compiled(info.batch), graph, weights, cache.keys, cache.values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delegate, "bind_kernel", emulated)
        patch.setattr(delegate, "load_helpers", lambda *_: helpers)
        yield Built(sample.artifact, sample.checkpoint, "cpu", (16, 32))


@contextmanager
def running(name, built, weights, drafts=None):
    """An engine with `step` and `finish`, which has captured its graphs and then replaced its cache; and its plugin."""
    kind, layout = name.split("-")
    artifact = built.artifact
    gc.collect()  # An earlier engine's kernels must not be unloaded during a capture.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAMK_STRICT", "1")
        if kind == "trtllm":
            with trtllm_stand_in.stand_in() as engine:
                options = trtllm.install(artifact)
                options.setdefault("kv_cache_config", {})["use_kv_cache_manager_v2"] = layout == "v2"
                options["model_kwargs"] = {"dtype": "bfloat16"}
                llm = engine.LLM(built.folder, device=built.device, weights=weights, **options)
                yield llm.engine, llm.model.adamk.delegate
            return
        patch.setenv("ADAMK_ARTIFACT", str(artifact.path))
        with vllm_stand_in.stand_in():
            vllm_plugin.register()
            config = vllm_stand_in.engine_config(built.folder, torch.bfloat16, artifact.max_context)
            config.speculative_config = drafts
            # Batches of 2 have a graph of the engine's own.
            runner = vllm_stand_in.Runner(config, weights, built.device, (*SIZES, 2), artifact.page_tokens, layout)
            runner.replace_cache(runner.pool.shape[1] + 5)
            yield runner, runner.model.adamk.delegate


def settled(plugin, device):
    torch.get_device_module(device).synchronize()
    return plugin.share


@pytest.mark.parametrize(
    ("built", "name"),
    [
        *(("cpu", name) for name in ENGINES[:2]),
        *(pytest.param("cuda-gptq", name, marks=pytest.mark.gpu) for name in ENGINES[:2]),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ENGINES),
    ],
    indirect=["built"],
    scope="module",
)
def test_replayed_steps_match_transformers(built, name):
    weights, (short, long) = built.weights, built.edges
    steps = 6 if built.device == "cuda" else 2
    random = Random(0)
    texts, found, path = {}, {}, {"kernel": 0, "engine": 0}

    def tokens(count):
        return random.choices(range(built.artifact.graph.vocabulary), k=count)

    with running(name, built, weights) as (engine, plugin):
        before = settled(plugin, built.device)

        def step(decoding, **prompts):
            batch = {request: tokens(1) for request in decoding} | {key: tokens(n) for key, n in prompts.items()}
            # No batch with a prompt is so short that a kernel for chains takes it.
            own = not prompts and not (name.startswith("vllm") and len(batch) == 2)
            path["kernel" if own else "engine"] += 1
            for (request, new), logits in zip(batch.items(), engine.step(batch), strict=True):
                texts[request] = texts.get(request, []) + new
                found.setdefault((request, own), {})[len(texts[request]) - 1] = logits

        def decode(requests):
            for _ in range(steps):
                step(requests)

        step("", a=short - steps // 2)
        decode("a")
        step("a", b=long - steps // 2, c=2)
        decode("cab")  # three rows and one of padding
        engine.finish("b")
        decode("ac")
        step("ca", d=short // 2, e=3)  # on the pages that b had
        decode("deca")
        engine.finish("a")
        decode("ecd")  # the same graph, back in the shortest range
        for request in "de":
            engine.finish(request)
        decode("c")
        after = settled(plugin, built.device)

    assert plugin.declined is None and {check.batch for check in plugin.comparisons if not check.chains} == set(SIZES)
    assert after.kernel_steps - before.kernel_steps == path["kernel"]
    assert after.engine_steps - before.engine_steps == path["engine"]
    for own in (True, False):  # The engine's steps read what the kernel wrote, and the other way round.
        parts = [(texts[request], logits) for (request, by_kernel), logits in found.items() if by_kernel == own]
        assert_near_transformers(built, weights, parts, f"{name}, {'kernel' if own else 'engine'}")


def assert_near_transformers(built, weights, parts, label):
    """Each part is a text, and logits by their position in it."""
    model = Upstream(built.artifact.model_config, weights)
    got = torch.stack([row for _, logits in parts for row in logits.values()])
    exact, rounded = (
        torch.cat([model.logits_at(text, list(logits), float32) for text, logits in parts]) for float32 in (True, False)
    )
    ours, theirs = distance(got, exact), distance(rounded, exact)
    print(f"{label}: {ours:.4f} from float32; transformers {theirs:.4f}")
    assert ours <= MAX_RATIO * theirs


@pytest.mark.parametrize("name", ENGINES[:2])
@pytest.mark.parametrize("built", ["cpu", ON_GPU], indirect=True, scope="module")
def test_a_replay_whose_logits_are_not_finite_spares_the_other_rows(built, name):
    with running(name, built, built.weights) as (engine, plugin):
        engine.step({request: [5, 6, 7] for request in "abc"})
        with torch.inference_mode():
            if name.startswith("vllm"):
                engine.pool[:, engine.blocks["b"]] = torch.nan
            else:
                manager = engine.manager
                manager.pool.unflatten(0, (-1, manager.num_local_layers * 2))[manager.blocks["b"]] = torch.nan
        logits = engine.step({request: [8] for request in "abc"})
    assert logits[1].isnan().all() and logits[::2].isfinite().all() and plugin.report()["failure"] is None


@pytest.mark.parametrize("built", ["cpu", ON_GPU], indirect=True, scope="module")
def test_drafts_in_a_replay_and_short_prompts_match_transformers(built):
    weights, texts, found = built.weights, {}, {}
    drafts = Bag(method="ngram", num_speculative_tokens=1)
    with running("vllm-LBHNC", built, weights, drafts) as (engine, plugin):
        before = settled(plugin, built.device)
        for batch in ({"a": [5, 6, 7]}, {"b": [*range(9, 14)], "a": [8]}, {"a": [1, 2], "b": [3, 4], "c": [*range(6)]}):
            for (request, new), logits in zip(batch.items(), engine.step(batch), strict=True):
                texts[request] = texts.get(request, []) + new
                found.setdefault(request, {})[len(texts[request]) - 1] = logits
        for request, logits in zip("cab", engine.step({request: [7, 9] for request in "cab"}).split(2), strict=True):
            found[request] |= dict(enumerate(logits, len(texts[request])))
            texts[request] = [*texts[request], 7, 9]
        after = settled(plugin, built.device)
    assert (after.kernel_steps - before.kernel_steps, after.engine_steps - before.engine_steps) == (3, 1)
    assert_near_transformers(built, weights, [(texts[request], found[request]) for request in texts], "chains")


@pytest.mark.parametrize("name", ENGINES[:2])
@pytest.mark.parametrize("built", [ON_GPU], indirect=True, scope="module")
def test_a_replay_reads_packed_copies_until_a_weight_is_written(built, name):
    """The last write is itself a replay, which PyTorch does not see."""
    with running(name, built, built.weights) as (engine, plugin):
        head = engine.model.lm_head.weight

        def step(request):
            if name.startswith("trtllm"):
                plugin.before_step()  # Its executor's part.
            return engine.step({request: [8]}).clone()

        for request in "abc":
            engine.step({request: list(range(20))})
        before, steps = step("a"), settled(plugin, built.device).kernel_steps
        assert plugin.report()["packed_bytes"] >= built.artifact.plan.memory.packed_bytes > 0
        with torch.inference_mode():
            head.data.copy_(-head)
            with torch.cuda.graph(update := torch.cuda.CUDAGraph()):
                head.data.neg_()
        after = step("b")
        update.replay()
        assert distance(after, -before) < 0.04 and distance(step("c"), -after) < 1e-3
        assert settled(plugin, built.device).kernel_steps == steps + 2 and not plugin.report()["packed_bytes"]


def fail_a_replay(path, folder, device, name):
    """In a process of its own, since it ends the CUDA context."""
    built = Built(open_artifact(path), Path(folder), device, (0, 0))
    with running(name, built, built.weights) as (engine, _):
        engine.step({"a": [5, 6, 7]})
        for token in (8, 2**30):
            print("sampled", engine.step({"a": [token]}).argmax().item(), flush=True)


@pytest.mark.parametrize("built", [ON_GPU], indirect=True)
def test_a_failed_replay_stops_the_engine_and_says_why(built):
    code = "import sys; from tests.gpu.test_plugins import fail_a_replay; fail_a_replay(*sys.argv[1:])"
    command = [sys.executable, "-c", code, built.artifact.path, built.folder, built.device]
    options = {"cwd": Path(__file__).parents[2], "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    for child in [subprocess.Popen([*command, name], **options, **pipes) for name in ENGINES[2:]]:
        output, log = child.communicate(timeout=120)
        assert child.returncode != 0 and output.count("sampled") == 1, log
        assert "The engine must stop." in log and "The kernel refused its input" in log, log
