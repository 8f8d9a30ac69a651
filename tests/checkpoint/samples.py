"""Checkpoint folders for `tests.graphs.decoder()`, and tokenizers of both common kinds."""

import json

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from adamk.checkpoint import open_checkpoint
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tokenizer import load_tokenizer
from adamk.runtime.weights.given import random_weights
from adamk.spec import ModelSpec
from tests.graphs import decoder

VOCABULARY = 320
KINDS = ("sentencepiece", "metaspace", "bytes")
CONFIG = {
    "model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4,
    "num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16",
}  # fmt: skip
GRAPH = decoder(vocabulary=VOCABULARY)
TIED = decoder(vocabulary=VOCABULARY, tied=True)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


def tensors(graph=GRAPH, seed=0):
    return random_weights(graph, "cpu", seed)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def write_checkpoint(folder, stored=None, shards=1, **config):
    write_json(folder / "config.json", CONFIG | config)
    stored = tensors() if stored is None else stored
    if shards == 1:
        save_file(stored, folder / "model.safetensors")
        return folder
    weight_map = {name: shard_name(i % shards + 1, shards) for i, name in enumerate(stored)}
    for file in set(weight_map.values()):
        save_file({name: stored[name] for name in stored if weight_map[name] == file}, folder / file)
    write_json(folder / INDEX, {"weight_map": weight_map})
    return folder


def shard_name(number, count):
    return f"model-{number:05}-of-{count:05}.safetensors"


def read(source, **settings):
    return open_checkpoint(ModelSpec("tiny", str(source), **settings))


def write_tokenizer(folder, kind="sentencepiece", added=(), **settings):
    """`sentencepiece` is built as Llama 2's, `metaspace` as Mistral's, and `bytes` as Llama 3's."""
    special = ["<unk>", "<s>", "</s>"]
    if kind == "bytes":
        pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        words = ["▁", "▁▁", "▁hello", "▁world", "▁do", "▁n", "n", "'", "▁'", "t", "s", "ve", ".", "▁.", "▁,", "ing"]
        pieces = special + words + [f"<0x{byte:02X}>" for byte in range(256)]
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        if kind == "metaspace":
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens(list(added))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", defaults | settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def sample_tokenizer(folder, kind="sentencepiece", **settings):
    return load_tokenizer(Folder(write_tokenizer(folder, kind, **settings)), CONFIG)
