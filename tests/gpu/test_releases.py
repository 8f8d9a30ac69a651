"""The kernels that each release stored, run by today's runtime. Without a card, the same tests run on the CPU."""

import gzip
import json
from hashlib import sha256
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
from cuda.bindings import driver

import adamk
from adamk.cli.main import main
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Request, Sampling

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("releases/*/expected.json"))
PROMPT, FORCED = [1, 17, 40, 99], [200, 5, 64]
"""expected.json has the logits after these."""
PROMPTS = [PROMPT + FORCED, list(range(100, 130)), list(range(3, 43))]
"""More than the sample's batch. One answer crosses into a second page, and one prompt does."""
ROUNDING = 0.12
"""Allowed between two logits. bf16 moves those of the sample by 0.01 on average, and by 0.06 at most."""
FP8_ROUNDING = 0.02
"""More by relative L2 with an FP8 cache, where a key that bf16 rounds the other way may get the next code."""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def artifact(release, tmp_path_factory):
    return pulled(release / "sample.tar.gz", tmp_path_factory.mktemp("release"))


@pytest.fixture
def expected(release):
    return torch.tensor(read(release / "expected.json")["logits"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, artifact):
    if request.param == "cuda":
        card, needs = torch.cuda.get_device_properties(0), read(artifact / "adamk.json")["host"]
        if (f"sm_{card.major}{card.minor}", card.multi_processor_count) != (needs["arch"], needs["sms"]):
            pytest.skip(f"the stored kernels are for an H100 SXM or an H200, and this card is {card.name}")
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The cubin's hash and the entry of each kernel that the CUDA driver launches, or captures in a graph."""
    cubins, kernels, seen = {}, {}, set()

    def watch(name, note):
        real = getattr(driver, name)

        def watched(*arguments):
            result = real(*arguments)
            if result[0] == driver.CUresult.CUDA_SUCCESS:
                note(*result[1:], *arguments)
            return result

        watched.__name__ = name
        monkeypatch.setattr(driver, name, watched)

    watch("cuModuleLoadData", lambda module, cubin: cubins.update({int(module): sha256(cubin).hexdigest()}))
    watch("cuModuleGetFunction", lambda new, module, entry: kernels.update({int(new): (cubins[int(module)], entry)}))
    for name in ("cuLaunchKernel", "cuLaunchCooperativeKernel"):
        watch(name, lambda kernel, *_: seen.add(kernels[int(kernel)]))
    return seen


@pytest.fixture
def answer(artifact, device, launched):
    """Submits requests together to a service, and gives each one's events."""
    steps = SimpleQueue()

    def answer(*requests):
        service.submit(requests)
        events = {each.id: [] for each in requests}
        while not all(own and own[-1].finish_reason for own in events.values()):
            for event in steps.get(timeout=60):
                assert event.error is None
                events[event.request].append(event)
        return list(events.values())

    service = open_service(artifact, device=device)
    try:
        service.start(steps.put)
        yield answer
    finally:
        service.close()


def pulled(file, folder):
    (folder / "sample.tar").write_bytes(gzip.decompress(file.read_bytes()))
    assert main(["pull", str(folder / "sample.tar"), "--out", str(folder / "artifact")]) == 0
    return folder / "artifact"


def read(path):
    return json.loads(path.read_text())


def tokens_of(events):
    return [event.token for event in events]


def logits_before(engine, prompt, tokens):
    """A row for each of the tokens."""
    return engine.teacher_force(prompt[:-1], [prompt[-1], *tokens[:-1]]).cpu()


def kernels_of(cubin, entries):
    assert entries
    return {(sha256(cubin.read_bytes()).hexdigest(), entry.encode()) for entry in entries}


def entries_in(value):
    """Of the kernels that a part of helpers.json names."""
    if isinstance(value, dict):
        return {value.get("entry", ""), *entries_in(list(value.values()))} - {""}
    return {entry for item in value for entry in entries_in(item)} if isinstance(value, list) else set()


def test_the_megakernel_gives_the_stored_logits(artifact, device, expected, launched):
    with adamk.load(artifact, device=device) as engine:
        logits = engine.teacher_force(PROMPT, FORCED)[-1].cpu()
    assert (logits - expected).norm() / expected.norm() < 0.04
    if device == "cuda":
        (kernel,) = read(artifact / "adamk.json")["kernels"]
        assert kernels_of(artifact / kernel["cubin"], [kernel["entry"]]) <= launched


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_the_featured_sample_drafts_and_ranks_as_it_did(release, device, tmp_path):
    stored = read(release / "expected.json")["featured"]
    with adamk.load(pulled(release / "featured.tar.gz", tmp_path), device=device) as engine:
        logits, then = engine.teacher_force(PROMPT, FORCED)[-1].cpu(), torch.tensor(stored["logits"])
        assert (logits - then).norm() / then.norm() < 0.04 + FP8_ROUNDING
        scores = {item.text: item.score for item in engine.beam_search(PROMPT, 4, choices="products")}
        assert scores == pytest.approx(stored["scores"], rel=0.02)
        tokens = engine.generate(PROMPT, 16, ignore_eos=True).token_ids
        logits = logits_before(engine, PROMPT, tokens)
        assert (logits.amax(-1) - logits[range(16), tokens]).max() <= 2 * ROUNDING


def test_generate_and_the_service_agree_up_to_a_near_tie(artifact, device, answer):
    served = answer(*(Request(str(index), prompt, 8, ignore_eos=True) for index, prompt in enumerate(PROMPTS)))
    with adamk.load(artifact, device=device) as engine:
        for prompt, events in zip(PROMPTS, served, strict=True):
            tokens = engine.generate(prompt, 8, ignore_eos=True).token_ids
            best, second = logits_before(engine, prompt, tokens).topk(2).values.T
            clear = int((best - second > ROUNDING).cumprod(0).sum())
            assert clear >= 2, "The comparison must reach a decode step."
            assert len(events) == 8 and tokens_of(events)[:clear] == tokens[:clear]
            # Past a tie, each of the service's tokens must still be one of the likeliest.
            logits = logits_before(engine, prompt, tokens_of(events))
            assert (logits.amax(-1) - logits[range(8), tokens_of(events)]).max() <= ROUNDING


def test_the_helpers_prefill_to_the_stored_logits(artifact, device, answer, expected, launched):
    ((event,),) = answer(Request("a", PROMPT + FORCED, 1, Sampling(logprobs=20)))
    tokens, logprobs = zip(*event.logprobs.top, strict=True)
    assert event.token == expected.argmax()
    torch.testing.assert_close(torch.tensor(logprobs), expected.log_softmax(0)[list(tokens)], rtol=0, atol=ROUNDING)
    if device == "cuda":
        prefill = read(artifact / "helpers/helpers.json")["prefill"]
        # A short first pass gathers no cached keys, and takes only the product for the fewest tokens.
        idle = [launch for launch in prefill["body"] if launch["kind"] == "gathered"]
        idle += [[it.get("tiled"), it.get("products", [])[1:]] for it in prefill["unpackers"]]
        entries = entries_in(prefill) - entries_in(idle)
        assert kernels_of(artifact / "helpers/helpers.cubin", entries) <= launched


def test_the_helpers_sample(artifact, device, answer, launched):
    def draw(**settings):
        return tokens_of(*answer(Request("a", PROMPT, 16, Sampling(**settings), ignore_eos=True)))

    drawn, again, other = (draw(temperature=2, top_k=3, seed=seed) for seed in (7, 7, 8))
    assert drawn == again != other
    with adamk.load(artifact, device=device) as engine:
        logits = logits_before(engine, PROMPT, drawn)
    assert (logits[range(16), drawn] >= logits.topk(3).values[:, -1] - ROUNDING).all()

    assert len(set(draw())) < 16 == len(set(draw(repetition_penalty=100)) - set(PROMPT))
    choices = [[7, 8, 9], [7, 10], [11, 12]]
    assert tokens_of(*answer(Request("a", PROMPT, 4, choices=choices))) in choices
    if device == "cuda":
        entries = entries_in(read(artifact / "helpers/helpers.json")["sampler"])
        assert kernels_of(artifact / "helpers/helpers.cubin", entries) <= launched
