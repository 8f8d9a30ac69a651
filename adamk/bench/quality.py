"""What quantisation costs: how far it moves the next token's distribution. Both sides are transformers in float32."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.graph import PACKED_COPY
from adamk.artifact.quantised import unquantised
from adamk.bench.text import Sample
from adamk.bench.upstream import Upstream
from adamk.checkpoint.accounting import Stored, find_tensors, plain_experts, scheme_in
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.headers import StoredTensor
from adamk.errors import InputError
from adamk.runtime.dtypes import torch_dtype
from adamk.runtime.reading import Reader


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
