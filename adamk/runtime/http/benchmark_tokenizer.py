"""A tokenizer for random weights that have none, so that a benchmark pays for text as a real request does."""

import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from adamk.checkpoint.tokenizer import BYTE_LETTERS, Tokenizer

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def stand_in_tokenizer(vocabulary: int) -> Tokenizer:
    """Byte-level BPE, as in Llama 3 and Qwen, of the model's size: the bytes, then " a" to " z", " aa" and so on."""
    space = BYTE_LETTERS[ord(" ")]
    every_word = (space + "".join(word) for length in count(1) for word in product(ascii_lowercase, repeat=length))
    words = list(islice(every_word, max(vocabulary - len(BYTE_LETTERS), 0)))
    ids = {piece: token for token, piece in enumerate([*BYTE_LETTERS, *words])}
    backend = Backend(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return Tokenizer(backend, {}, _TEMPLATE, "the stand-in")


def save_stand_in_tokenizer(vocabulary: int, folder: Path) -> None:
    stand_in_tokenizer(vocabulary).backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
