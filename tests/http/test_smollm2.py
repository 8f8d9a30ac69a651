"""A real model, the real server and the official client, against transformers."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from adamk.capture import capture
from adamk.errors import UnavailableError
from adamk.runtime.weights.sources import find_weights
from tests.checkpoint.samples import read
from tests.http.harness import running
from tests.runtime.samples import write_artifact

GREEDY = {"model": "smollm2", "temperature": 0}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    try:
        checkpoint = read("HuggingFaceTB/SmolLM2-135M-Instruct")
        graph = capture(checkpoint.config, checkpoint.dtype)
        artifact = write_artifact(tmp_path_factory.mktemp("smollm2"), checkpoint, graph, max_context=64)
        folder = find_weights(artifact, None).folder.path
    except UnavailableError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")
    # A prefill that starts at a reused page rounds otherwise than transformers' single pass.
    with running(artifact, "--served-model-name", "smollm2", "--no-prefix-reuse") as served:
        yield served.openai(), AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


def continued(model, inputs, count):
    return model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs.input_ids.shape[1] :].tolist()


def test_a_chat_is_what_transformers_gives_streamed_or_not(smollm2):
    client, tokenizer, model = smollm2
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    new = continued(model, inputs, 30)
    text = tokenizer.decode(new, skip_special_tokens=True)
    assert "Paris" in text and new[-1] == tokenizer.eos_token_id

    answer = client.chat.completions.create(messages=MESSAGES, **GREEDY, logprobs=True)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (inputs.input_ids.shape[1], len(new))
    assert [entry.token for entry in choice.logprobs.content] == [tokenizer.decode([token]) for token in new]

    chunks = client.chat.completions.create(messages=MESSAGES, **GREEDY, stream=True, stop="f Fra")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text[: text.index("f Fra")]


def test_a_streamed_completion_keeps_its_characters_whole(smollm2):
    client, tokenizer, model = smollm2
    prompt = "聪明的小猫 🙂 说"
    expected = tokenizer.decode(continued(model, tokenizer(prompt, return_tensors="pt"), 10), skip_special_tokens=True)
    chunks = list(client.completions.create(prompt=prompt, max_tokens=10, **GREEDY, stream=True, logprobs=0))
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert "".join(pieces) == expected and "" in pieces
    offsets = [chunk.choices[0].logprobs.text_offset[0] for chunk in chunks]
    assert offsets == [len("".join(pieces[:count])) for count in range(10)]


def test_the_model_picks_from_a_list(smollm2):
    client, _, _ = smollm2
    cities = {"guided_choice": [" Berlin", " Paris, of course", " Madrid"]}
    (choice,) = client.completions.create(prompt="The capital of France is", **GREEDY, extra_body=cities).choices
    assert (choice.text, choice.finish_reason) == (" Paris, of course", "stop")


def test_an_echoed_prompt_has_transformers_log_probabilities(smollm2):
    client, tokenizer, model = smollm2
    inputs = tokenizer(prompt := "The capital of France is Paris.", return_tensors="pt")
    logits = model(**inputs).logits[0, :-1].float()
    expected = logits.log_softmax(-1).gather(1, inputs.input_ids[0, 1:, None])[:, 0].tolist()
    (choice,) = client.completions.create(prompt=prompt, **GREEDY, echo=True, logprobs=1, max_tokens=0).choices
    assert (choice.text, "".join(choice.logprobs.tokens)) == (prompt, prompt)
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
