"""What quantisation costs: how far it moves the next token's distribution. Both sides are transformers in float32."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.accounting import Stored, find_tensors, plain_experts, scheme_in
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.headers import StoredTensor
from adamk.checkpoint.tokenizer import Tokenizer
from adamk.errors import InputError
from adamk.graph import PACKED_COPY
from adamk.graph.quantised import unquantised
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.runtime.weights.streaming import Reader
from adamk.verify.upstream import Upstream

_WINDOWS, _WINDOW_TOKENS = 4, 512
_CHARACTERS_A_TOKEN = 8
"""More than any tokenizer's mean, so that a window's stretch of text is long enough."""


@dataclass(frozen=True)
class Quality:
    text: str
    tokens: int
    """Those that were predicted."""
    kl_divergence: float
    """The mean, in nats, from the 16-bit weights' distribution to the quantised ones'."""
    top1_agreement: float
    perplexity: float
    original_perplexity: float


def open_original(artifact: Artifact, path: Path) -> tuple[Folder, dict[str, Stored]]:
    """The 16-bit checkpoint that the artifact's was quantised from."""
    folder, where = Folder(path), f"{path}/config.json"
    if scheme_in(folder, artifact.whole_graph.dtype):
        raise InputError(f"{path} is quantised too. Give --original the model's 16-bit checkpoint.")
    if "config.json" in folder.names:
        require_same_model(artifact.model_config, canonical_config(folder.json("config.json"), where), where)
    return folder, find_tensors(unquantised(artifact.whole_graph), folder)


def original_model(
    artifact: Artifact, folder: Folder, stored: Mapping[str, Stored], device: torch.device
) -> Upstream | None:
    """The model before quantisation, which is read from the folder as it runs. None if the folder's is quantised."""
    plain = {name.removesuffix(PACKED_COPY): each for name, each in stored.items() if isinstance(each, StoredTensor)}
    graph, reader = unquantised(artifact.whole_graph), Reader(folder, device)
    stacks = {name: experts for name, each in stored.items() if (experts := plain_experts(each))}
    if graph.tensors().keys() - {*plain, *stacks}:
        return None

    def read(name: str, dtype: torch.dtype) -> Tensor:
        if name in stacks:
            return reader.read_stacks([stacks[name]], torch_dtype(graph.dtype))[0].to(dtype)
        return reader.read([plain[name]], torch_dtype(graph.dtype))[0].to(dtype)

    return Upstream.streamed(artifact.model_config, graph, device, read)


@dataclass(frozen=True)
class Sample:
    label: str
    windows: list[list[int]]
    """All of one length."""


def measure_quality(original: Upstream, quantised: Upstream, sample: Sample) -> Quality:
    return compare(original.all_logits(sample.windows), quantised.all_logits(sample.windows), sample)


def compare(original: Tensor, quantised: Tensor, sample: Sample) -> Quality:
    """Logits are [windows, tokens, vocabulary]."""
    by_token = torch.cat([_by_token(*each) for each in zip(original, quantised, sample.windows, strict=True)], dim=1)
    divergence, agreement, *surprises = by_token.double().mean(1)
    perplexities = (float(surprise.exp()) for surprise in surprises)
    return Quality(sample.label, by_token.shape[1], float(divergence), float(agreement), *perplexities)


def _by_token(original: Tensor, quantised: Tensor, tokens: Sequence[int]) -> Tensor:
    """In the order of `Quality`."""
    p, q = (logits[:-1].log_softmax(-1) for logits in (original, quantised))
    following = torch.tensor(tokens[1:], device=p.device)[:, None]
    surprises = (-each.gather(1, following)[:, 0] for each in (q, p))
    return torch.stack([(p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).float(), *surprises])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}.") from None


def sample_of(tokenizer: Tokenizer | None, vocabulary: int, positions: int, file: Path | None = None) -> Sample:
    """Windows spread evenly over the file, or else over the English prose that comes with Python."""
    size = min(_WINDOW_TOKENS, positions)
    if file:
        if tokenizer is None:
            raise InputError("--text needs the model's tokenizer. Give --weights DIR with tokenizer.json in it.")
        return Sample(str(file), _windows(read_text(file), tokenizer, vocabulary, size))
    if tokenizer:
        with suppress(InputError):  # from a tokenizer that is not for prose
            return Sample("Python's language reference", _windows(_python_reference(), tokenizer, vocabulary, size))
    random = Random(0)
    return Sample("random tokens", [random.choices(range(vocabulary), k=size) for _ in range(_WINDOWS)])


def _windows(text: str, tokenizer: Tokenizer, vocabulary: int, size: int) -> list[list[int]]:
    stretch = size * _CHARACTERS_A_TOKEN
    count = min(max(len(text) // stretch, 1), _WINDOWS)
    starts = (len(text) * index // count for index in range(count))
    windows = [tokenizer.encode(text[start : start + stretch])[:size] for start in starts]
    if (shortest := min(map(len, windows))) < 2:
        raise InputError("The text is too short to predict a token of. Give --text a few pages.")
    if (largest := max(map(max, windows))) >= vocabulary:
        raise InputError(f"The tokenizer gives the token {largest}, and the model has only {vocabulary}.")
    return [window[:shortest] for window in windows]


def _python_reference() -> str:
    """Without its line breaks and indents."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip())
