import random

import pytest

from adamk.runtime.detokenizer import Detokenizer, StopStrings, context_of
from tests.checkpoint.samples import KINDS, sample_tokenizer


def pieces_of(tokenizer, tokens, context=(), stops=()):
    detokenizer, pieces = Detokenizer(tokenizer, context, StopStrings(stops)), []
    while not detokenizer.stopped and len(pieces) < len(tokens):
        pieces.append(detokenizer.add(tokens[len(pieces)], last=len(pieces) == len(tokens) - 1))
    return pieces


def test_characters_stay_whole_and_spaces_in_place(tmp_path):
    by_bytes = sample_tokenizer(tmp_path / "bytes", "bytes")
    assert pieces_of(by_bytes, by_bytes.encode("a聪🙂b")) == ["", "a", "", "", "聪", "", "", "", "🙂", "b"]
    by_words = sample_tokenizer(tmp_path / "words")
    assert pieces_of(by_words, by_words.encode("hello world聪 do")) == ["", "hello", " world", "", "", "", "聪 do"]


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_stream_to_the_unstreamed_text(tmp_path, kind):
    tokenizer, generator = sample_tokenizer(tmp_path, kind), random.Random(0)
    # Words and special tokens, whole characters, their loose bytes, and an id beyond the tokenizer's last.
    characters = [tokenizer.encode(character)[1:] for character in "聪🙂é\n\N{REPLACEMENT CHARACTER}"]
    runs = [[token] for token in [*range(19), *range(19), *characters[0], 319]] + characters
    for _ in range(600):
        tokens = [token for run in generator.choices(runs, k=generator.randint(1, 10)) for token in run]
        assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens), tokens


@pytest.mark.parametrize("kind", KINDS)
def test_wherever_a_text_is_cut_the_reply_is_what_it_adds_to_the_prompt(tmp_path, kind):
    tokenizer, text = sample_tokenizer(tmp_path, kind), "hello 聪🙂 world é do"
    tokens = tokenizer.encode(text)
    for cut in range(1, len(tokens)):
        prompt = b"".join(map(tokenizer.token_bytes, tokens[1:cut])).decode(errors="ignore").lstrip(" ")
        assert prompt + "".join(pieces_of(tokenizer, tokens[cut:], context_of(tokenizer, tokens[:cut]))) == text


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_end_where_decoding_them_all_first_shows_a_stop_string(tmp_path, kind):
    tokenizer, generator = sample_tokenizer(tmp_path, kind), random.Random(0)
    runs = [tokenizer.encode(text)[1:] for text in ("hello", " do", "n't", ".", " .", "\n", "聪", "🙂", "s")]
    runs += [runs[6][-1:], [319]]
    stopped = 0
    for _ in range(300):
        tokens = [token for run in generator.choices(runs, k=generator.randint(1, 8)) for token in run]
        full = tokenizer.decode(tokens) + "xyz"
        starts = generator.choices(range(len(full)), k=generator.randint(1, 3))
        stops = [full[start : start + generator.randint(1, 6)] for start in starts]
        for count in range(1, len(tokens) + 1):
            expected = tokenizer.decode(tokens[:count])
            if found := [expected.index(stop) for stop in stops if stop in expected]:
                expected = expected[: min(found)]
                break
        pieces = pieces_of(tokenizer, tokens, stops=stops)
        assert ("".join(pieces), len(pieces)) == (expected, count), (tokens, stops)
        stopped += bool(found)
    assert 50 < stopped < 290


def test_stop_strings_match_with_special_tokens_spelt_out_and_without(tmp_path):
    tokenizer, generator = sample_tokenizer(tmp_path, "bytes"), random.Random(0)
    by_name = 0
    for _ in range(1000):
        words = generator.choices(["a", "b", "<", "<s>", "</s>"], k=generator.randint(1, 8))
        tokens = [tokenizer.encode(word)[1] for word in words]
        full = "".join(generator.sample(words, len(words)))
        stops = [full[(start := generator.randrange(len(full))) :][: generator.randint(2, 7)] for _ in range(2)]
        for count in range(1, len(words) + 1):
            letters = [(letter, len(word) == 1) for word in words[:count] for letter in word]
            spelt, text = "".join(words[:count]), "".join(letter for letter, shown in letters if shown)
            ends = [sum(shown for _, shown in letters[: spelt.index(stop)]) for stop in stops if stop in spelt]
            by_name += bool(ends) and not any(stop in text for stop in stops)
            if ends := ends + [text.index(stop) for stop in stops if stop in text]:
                text = text[: min(ends)]
                break
        pieces = pieces_of(tokenizer, tokens, stops=stops)
        assert ("".join(pieces), len(pieces)) == (text, count), (words, stops, start)
    assert by_name > 100
