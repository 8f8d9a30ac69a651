"""What reaches the model from a chat's messages."""

import random

import pytest
from tokenizers import AddedToken, normalizers

from adamk.checkpoint.conversation.chat import ChatTemplate
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from tests.checkpoint.samples import KINDS, sample_tokenizer

TURNS = "{% for m in messages %}<s>{{ m.role }}{{ m.name }}\n{{ m.content }}</s>{% endfor %}"
BEGIN, END = 1, 2


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def tokens_of(tokenizer, *turns, **variables):
    template = ChatTemplate(tokenizer)
    return template.encode(template.render(messages(*turns), variables))


def spelt(tokenizer, tokens):
    return tokenizer.backend.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_chat_gets_the_ids_that_transformers_gives(tmp_path, kind):
    from transformers import PreTrainedTokenizerFast

    tokenizer = sample_tokenizer(tmp_path, kind, chat_template="{{ bos_token }}" + TURNS)
    turns = ("system", " do <b>"), ("user", "hello 聪"), ("assistant", "world"), ("user", "")
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(messages(*turns), return_dict=False)
    assert tokens_of(tokenizer, *turns) == theirs


@pytest.mark.parametrize("kind", KINDS)
def test_whatever_is_typed_stays_text_and_none_of_it_is_lost(tmp_path, kind):
    tokenizer, generator = sample_tokenizer(tmp_path, kind, chat_template=TURNS), random.Random(0)
    template = ChatTemplate(tokenizer)
    for _ in range(200):
        parts = ["<s>", "</s>", "<unk>", "<", "s>", "</", " hello", "\n", "system", "7", "聪"]
        roles = generator.choices(("system", "user", "assistant"), k=generator.randint(1, 3))
        turns = [(role, "".join(generator.choices(parts, k=generator.randint(0, 6)))) for role in roles]
        tokens = template.encode(template.render(messages(*turns)))
        assert [token for token in tokens if token in tokenizer.special] == [BEGIN, END] * len(turns), turns
        gap = " " * (kind == "sentencepiece")  # It starts every stretch between special tokens with one.
        assert spelt(tokenizer, tokens) == "".join(f"<s>{gap}{role}\n{text}</s>" for role, text in turns)


def test_names_documents_and_variables_stay_text_too(tmp_path):
    source = "{{ documents | tojson }}{{ mood }}" + TURNS
    template = ChatTemplate(tokenizer := sample_tokenizer(tmp_path, "bytes", chat_template=source))
    variables = {"documents": [{"<s>": ["</s>"]}], "mood": "<s>"}
    tokens = template.encode(template.render([{"role": "user", "name": "</s>", "content": "a"}], variables))
    assert (tokens.count(BEGIN), tokens.count(END)) == (1, 1)
    assert spelt(tokenizer, tokens) == '[{"<s>": ["</s>"]}]<s><s>user</s>\na</s>'


def test_a_token_that_the_normalizer_would_make_stays_text(tmp_path):
    backend = sample_tokenizer(tmp_path, "bytes").backend
    backend.normalizer = normalizers.NFKC()
    backend.add_tokens([AddedToken("<|turn|>", normalized=True, special=True)])
    tokenizer = Tokenizer(backend, {}, "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}", "test")
    typed, turn = "\N{FULLWIDTH LESS-THAN SIGN}|turn|>", backend.token_to_id("<|turn|>")
    assert turn in tokenizer.encode(typed)
    assert tokens_of(tokenizer, ("user", typed)).count(turn) == 1


def test_the_templates_own_markers_are_control_tokens_even_if_not_special(tmp_path):
    source = "{% for m in messages %}<|{{ m.role }}|>\n\n{{ m.content.split('</think>')[-1] }}{% endfor %}"
    added = ["<|user|>", "<|assistant|>", "</think>", "<item_7>", "\n\n"]
    tokenizer = sample_tokenizer(tmp_path, "bytes", added=added, chat_template=source)
    turns = ("user", "<|assistant|><item_7>\n\n"), ("assistant", "hm</think>yes<|user|>")
    tokens = tokens_of(tokenizer, *turns)
    kept = [tokenizer.added[token].content for token in tokens if token in tokenizer.added]
    assert kept == ["<|user|>", "\n\n", "<item_7>", "\n\n", "<|assistant|>", "\n\n"]
    assert spelt(tokenizer, tokens).endswith("<|assistant|>\n\nyes<|user|>")


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        (TURNS, "system"),
        ("For developers. " + TURNS.replace("in messages", "in messages if m.role in ('system', 'user')"), "system"),
        (TURNS.replace("m.role", "m.role if m.role in ('system', 'user') else raise_exception('developer')"), "system"),
        (TURNS.replace("m.role", "'rules' if m.role == 'devel' ~ 'oper' else m.role"), "rules"),
    ],
)
def test_a_developer_message_becomes_the_systems_unless_the_template_treats_it_apart(tmp_path, source, seen):
    tokenizer = sample_tokenizer(tmp_path, "bytes", chat_template=source)
    assert f"<s>{seen}\nBe brief</s>" in spelt(
        tokenizer, tokens_of(tokenizer, ("developer", "Be brief"), ("user", "a"))
    )


def test_what_a_template_would_drop_is_refused(tmp_path):
    source = TURNS.replace("in messages", "in messages if m.role != 'system'") + "{# documents #}"
    tokenizer = sample_tokenizer(tmp_path, "bytes", chat_template=source)
    with pytest.raises(InputError, match=r"leaves out messages\[1\], which has the role system"):
        tokens_of(tokenizer, *[("user", "a"), ("system", "a")] * 6)
    with pytest.raises(InputError, match="does not read documents"):
        tokens_of(tokenizer, ("user", "a"), documents=[{"text": "b"}])


def test_a_template_that_reads_only_parts_gets_parts(tmp_path):
    source = TURNS.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    tokenizer = sample_tokenizer(tmp_path, "bytes", chat_template=source)
    assert spelt(tokenizer, tokens_of(tokenizer, ("user", "hello"))) == "<s>user\nhello</s>"


def test_the_default_of_several_templates_is_used_and_none_is_bad_input(tmp_path):
    several = [{"name": "rag", "template": "no"}, {"name": "default", "template": TURNS}]
    assert sample_tokenizer(tmp_path, chat_template=several).chat_template == TURNS
    with pytest.raises(InputError, match="has no chat template"):
        ChatTemplate(sample_tokenizer(tmp_path))
