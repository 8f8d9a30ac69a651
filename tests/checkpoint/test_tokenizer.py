import base64
import json
import random

import pytest
import transformers
from packaging.version import Version
from tokenizers import Tokenizer as Backend

from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tokenizer import load_tokenizer
from adamk.errors import InputError
from tests.checkpoint.samples import CONFIG, KINDS, sample_tokenizer, write_json, write_tokenizer

TEXT = "hello world 聪明 🙂"


def load(folder, **config):
    return load_tokenizer(Folder(folder), CONFIG | config)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "Custom"])
def test_tokenizer_json_decides_whatever_class_the_settings_name(tmp_path, kind, label):
    settings = {"add_bos_token": False, "clean_up_tokenization_spaces": True, "pad_token": "<pad>", "legacy": True}
    write_tokenizer(tmp_path, kind, tokenizer_class=label, **settings)
    (tmp_path / "tekken.json").write_text("{}")
    file, tokenizer = Backend.from_file(str(tmp_path / "tokenizer.json")), load(tmp_path, model_type="qwen2")
    for text in (TEXT, "do n't . 123", "<pad></s> hello"):
        assert tokenizer.encode(text) == file.encode(text).ids
        assert tokenizer.decode(file.encode(text).ids) == file.decode(file.encode(text).ids)


def test_a_trainers_truncation_and_padding_are_left_out(tmp_path):
    wanted = sample_tokenizer(tmp_path).encode(TEXT)
    file = Backend.from_file(str(tmp_path / "tokenizer.json"))
    file.enable_truncation(2)
    file.enable_padding(length=64)
    file.save(str(tmp_path / "tokenizer.json"))
    assert load(tmp_path).encode(TEXT) == wanted


def test_files_saved_on_windows_read_alike(tmp_path):
    clean = sample_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    saved = load(tmp_path)
    assert (saved.encode(TEXT), saved.names, saved.chat_template) == (clean.encode(TEXT), clean.names, "{{ messages }}")
    (tmp_path / "chat_template.jinja").write_text("é", encoding="utf-16")
    with pytest.raises(InputError, match=r"chat_template\.jinja is not UTF-8"):
        load(tmp_path)


def test_tokens_that_only_the_settings_declare_are_added_under_their_numbers(tmp_path):
    declared = {"259": {"content": "<|end|>", "special": True}, "300": {"content": "<|lost|>", "special": True}}
    tokenizer = sample_tokenizer(tmp_path, "bytes", added_tokens_decoder=declared, eos_token={"content": "<|end|>"})
    assert (tokenizer.encode("<|end|>"), tokenizer.end_token) == ([1, 259], 259)
    assert tokenizer.decode(tokenizer.encode("<|lost|>")) == "<|lost|>"


def test_the_config_names_the_tokens_that_the_settings_leave_to_a_class(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer_config.json").unlink()
    assert load(tmp_path, bos_token_id=1, eos_token_id=2).names == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_continuation_adds_just_its_text(tmp_path, kind):
    tokenizer, generator = sample_tokenizer(tmp_path, kind), random.Random(0)
    texts = ["".join(generator.choices([" ", "hello", " world", "n", "\n", "聪"], k=3)) for _ in range(300)]
    continuations = tokenizer.encode_continuations(texts)
    assert tokenizer.decode_continuations(continuations) == texts
    assert [tokenizer.decode(tokenizer.encode("do") + it) for it in continuations] == [f"do{text}" for text in texts]
    assert tokenizer.encode("hello") + tokenizer.encode_continuations([" world"])[0] == tokenizer.encode("hello world")
    assert tokenizer.hides_first_space == (kind != "bytes")


def test_code_beside_a_tokenizer_is_never_run(tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="Custom", auto_map={"AutoTokenizer": ["custom.Custom", None]})
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert load(tmp_path).decode(load(tmp_path).encode(TEXT)) == TEXT
    (tmp_path / "tokenizer.json").rename(tmp_path / "vocab.json")
    with pytest.raises(InputError, match="needs code from the checkpoint, which adamk never runs"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"), [("{", "Cannot load the tokenizer"), ("version https://git-lfs.github.com", "git lfs pull")]
)
def test_a_broken_tokenizer_is_bad_input(tmp_path, content, message):
    (write_tokenizer(tmp_path) / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_prompt_in_another_encoding_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="not valid UTF-8 at character 4"):
        load(write_tokenizer(tmp_path)).encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_a_folder_with_only_sentencepieces_own_file(tmp_path):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    with (tmp_path / "tokenizer.model").open("wb") as model:
        SentencePieceTrainer.train(
            sentence_iterator=iter(["hello world", "the world says hello to the others"]), model_writer=model,
            model_type="bpe", vocab_size=300, byte_fallback=True, normalization_rule_name="identity", minloglevel=2,
        )  # fmt: skip
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    tokens = load(tmp_path).encode(TEXT)
    assert tokens == SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT, add_bos=True)
    assert load(tmp_path).decode(tokens) == TEXT


def test_a_folder_with_only_mistrals_own_file(tmp_path):
    ranks = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {"pattern": r"\s*\S+", "default_vocab_size": 259, "default_num_special_tokens": 3, "version": "v7"}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": ranks, "special_tokens": special}))
    try:
        assert load(tmp_path, model_type="mistral").encode("hi", special_tokens=False) == [3 + byte for byte in b"hi"]
    except InputError as error:
        assert "misnumbers tekken.json" in str(error) and Version(transformers.__version__) < Version("5.17")
