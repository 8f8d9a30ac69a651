"""`adamk verify` on packed weights: their logits, and what quantisation costs."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import adamk
from adamk.errors import InputError
from adamk.graph.codecs import WeightFormat
from adamk.graph.quantised import HEAD, linears, with_formats
from adamk.measure.reference import distance
from adamk.verify.logits import check_logits
from adamk.verify.samples import sample_of
from adamk.verify.upstream import Upstream
from tests.bench.samples import CONFIG, write_artifact
from tests.bench.test_verify import verify
from tests.graphs import decoder
from tests.models import save_tiny, tiny_model
from tests.quantised import write_gptq

W4, W8 = WeightFormat.parse("int4/g128/sym/fp16"), WeightFormat.parse("int8/g128/sym/fp16")
TIED = CONFIG | {"tie_word_embeddings": True}


def quantised(form, head=None, ordered=False, tied=False):
    graph = decoder(tied=tied, inner=256)
    formats = {name: form for name, _, layer in linears(graph) if layer is not None}
    return with_formats(graph, formats | ({HEAD: head} if head else {}), formats if ordered else ())


def verify_with(capsys, artifact, weights, *arguments):
    return verify(capsys, artifact, *map(str, arguments), weights=weights)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"), CONFIG, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def gptq(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("gptq")
    return folder, write_gptq(checkpoint, folder, ordered=True)


def logits_of(values, tokens):
    model = tiny_model(CONFIG)
    model.load_state_dict(values)
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits


def test_the_reference_is_transformers_on_the_checkpoints_values(tmp_path, gptq):
    folder, values = gptq
    engine = adamk.load(write_artifact(tmp_path, quantised(W4, ordered=True)), folder, "cpu")
    upstream, tokens = Upstream.of(engine), list(range(3, 43))
    assert distance(upstream.forward(tokens, 40, float32=True).logits, logits_of(values, [tokens])[0]) < 1e-5
    assert sum(each.untyped_storage().nbytes() for each in upstream._model.parameters()) < 100


def test_a_packed_tied_head_passes_and_a_wrong_matrix_fails(tmp_path):
    engine = adamk.load(
        write_artifact(tmp_path, quantised(W4, head=W4, tied=True), TIED, max_context=16), "random", "cpu"
    )
    assert not check_logits(engine).faults
    first, second = (f"model.layers.{layer}.self_attn.v_proj.weight" for layer in (0, 1))
    engine.weights = {**engine.weights, first: engine.weights[second]}
    assert check_logits(engine).faults


def test_the_cost_is_that_of_the_two_checkpoints(tmp_path, capsys, checkpoint, gptq):
    folder, values = gptq
    artifact = write_artifact(tmp_path, quantised(W4, ordered=True), max_context=24)
    code, result, notes = verify_with(capsys, artifact, folder)
    assert (code, result["quantization"]) == (0, None)
    assert "--original DIR" in " ".join(notes.split())

    code, result, _ = verify_with(capsys, artifact, folder, "--original", checkpoint)
    tokens = [it.tokens for it in sample_of(None, 203, 24).windows]
    p, q = (
        logits_of(each, tokens)[:, :-1].flatten(0, 1) for each in (load_file(checkpoint / "model.safetensors"), values)
    )
    following = torch.tensor(tokens)[:, 1:].flatten()
    expected = {
        "tokens": 92,
        "kl_divergence": functional.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="batchmean").item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "perplexity": functional.cross_entropy(q, following).exp().item(),
        "original_perplexity": functional.cross_entropy(p, following).exp().item(),
    }
    assert (code, result["quantization"].pop("text")) == (0, "random tokens")
    assert result["quantization"] == pytest.approx(expected, rel=1e-4)


def test_weights_that_are_quantised_on_loading_are_their_own_original(tmp_path, capsys):
    folder, costs = save_tiny(tmp_path / "tied", TIED, dtype=torch.bfloat16), []
    for graph in (quantised(W8, tied=True), quantised(W8, head=W4, tied=True), quantised(W4, tied=True)):
        code, result, _ = verify_with(capsys, write_artifact(tmp_path, graph, TIED, max_context=16), folder)
        assert code == 0, result
        costs.append(result["quantization"]["kl_divergence"])
    assert 0 < 10 * costs[0] < costs[1] < costs[2]


def test_random_weights_have_no_cost_to_report(tmp_path, capsys):
    code, result, _ = verify(capsys, write_artifact(tmp_path, quantised(W4), max_context=8))
    assert (code, result["logits"]["passed"], result["quantization"]) == (0, True, None)


class Letters:
    special = frozenset()

    def encode(self, text):
        return list(text.encode())


def test_the_default_text_is_prose_unless_the_tokenizer_cannot_give_it():
    sample = sample_of(Letters(), 256, 4096)
    assert (sample.label, [len(it.tokens) for it in sample.windows]) == ("Python's language reference", [512] * 4)
    assert b" the " in b"".join(bytes(it.tokens) for it in sample.windows)
    assert sample_of(Letters(), 50, 4096).label == "random tokens"


def test_a_file_that_the_model_cannot_score(tmp_path):
    file = tmp_path / "text"
    file.write_text("ab")
    with pytest.raises(InputError, match="token 98"):
        sample_of(Letters(), 98, 512, file)
    file.write_text("a")
    with pytest.raises(InputError, match="too short"):
        sample_of(Letters(), 128, 512, file)


def test_bad_input(tmp_path, capsys, checkpoint, gptq):
    artifact, plain = (write_artifact(tmp_path, graph, max_context=8) for graph in (quantised(W4), decoder()))
    other = save_tiny(tmp_path / "other", CONFIG | {"rope_theta": 5e5})
    (tmp_path / "bytes").write_bytes(b"\xff")
    (tmp_path / "text").write_text("Some words.")
    for arguments, message in [
        ((plain, checkpoint, "--original", checkpoint), "has 16-bit weights"),
        ((artifact, "random", "--original", checkpoint), "--weights random"),
        ((artifact, checkpoint, "--original", gptq[0]), "is quantised too"),
        ((artifact, checkpoint, "--original", other), "another model"),
        ((artifact, checkpoint, "--text", tmp_path / "absent"), "No such file"),
        ((artifact, checkpoint, "--text", tmp_path / "bytes"), "as UTF-8"),
        ((artifact, checkpoint, "--text", tmp_path / "text"), "needs the model's tokenizer"),
    ]:
        code, result, _ = verify_with(capsys, *arguments)
        assert code == 2, result
        assert message in result["error"]["message"]
