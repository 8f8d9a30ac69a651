"""What quantisation costs: how far it moves the next token's distribution. Both sides are transformers in float32."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.checkpoint.folder import Folder
from adamk.checkpoint.tensors.accounting import Stored, find_tensors, plain_experts, scheme_in
from adamk.checkpoint.tensors.headers import StoredTensor
from adamk.errors import InputError
from adamk.graph import PACKED_COPY
from adamk.graph.quantised import unquantised
from adamk.runtime.weights.dtypes import tensor_types
from adamk.runtime.weights.sources import with_adapter
from adamk.runtime.weights.streaming import Reader
from adamk.verify.samples import PASS_TOKENS, Sample, Window
from adamk.verify.upstream import Upstream


@dataclass(frozen=True)
class Quality:
    text: str
    tokens: int
    """Those that were predicted."""
    kl_divergence: float
    """The mean, in nats, from the original's distribution to the quantised model's."""
    top1_agreement: float
    perplexity: float
    original_perplexity: float

    def describe(self, original: str) -> str:
        return (
            f"KL divergence {self.kl_divergence:.3g} from {original}, top-1 agreement {self.top1_agreement:.1%}, "
            f"perplexity {self.perplexity:.4g} against {self.original_perplexity:.4g}, over {self.tokens:,} "
            f"predictions on {self.text}"
        )

    def faults(self, max_kl: float | None, min_agreement: float | None) -> list[str]:
        """A figure that is not a number passes no threshold."""
        faults = []
        if max_kl is not None and not self.kl_divergence <= max_kl:
            faults.append(f"The KL divergence of {self.kl_divergence:.3g} is above --max-kl {max_kl:g}.")
        if min_agreement is not None and not self.top1_agreement >= min_agreement:
            share, least = self.top1_agreement, f"{100 * min_agreement:g}%"
            faults.append(f"The top-1 agreement of {share:.1%} is below --min-agreement {least}.")
        return faults


def open_original(artifact: Artifact, path: Path) -> tuple[Folder, Mapping[str, Stored]]:
    """The 16-bit checkpoint that the artifact's was quantised from."""
    folder, where = Folder(path), f"{path}/config.json"
    if scheme_in(folder, artifact.whole_graph.dtype):
        raise InputError(f"{path} is quantised too. Give --original the model's 16-bit checkpoint.")
    if "config.json" in folder.names:
        require_same_model(artifact.model_config, canonical_config(folder.json("config.json"), where), where)
    graph = unquantised(artifact.whole_graph)
    return folder, with_adapter(artifact, graph, find_tensors(graph, folder))


def original_model(
    artifact: Artifact, folder: Folder, stored: Mapping[str, Stored], device: torch.device
) -> Upstream | None:
    """The model before quantisation, which is read from the folder as it runs. None if the folder's is quantised."""
    plain = {name.removesuffix(PACKED_COPY): each for name, each in stored.items() if isinstance(each, StoredTensor)}
    graph, reader = unquantised(artifact.whole_graph), Reader(folder, device)
    stacks = {name: experts for name, each in stored.items() if (experts := plain_experts(each))}
    if graph.tensors().keys() - {*plain, *stacks}:
        return None

    types = tensor_types(graph)

    def read(name: str, dtype: torch.dtype) -> Tensor:
        if name in stacks:
            return reader.read_stacks([stacks[name]], types[name][0])[0].to(dtype)
        return reader.read([plain[name]], types[name][0])[0].to(dtype)

    return Upstream.streamed(artifact.model_config, graph, device, read)


def measure_quality(original: Upstream, quantised: Upstream, sample: Sample) -> Quality:
    """A pass at a time, so a file of any length takes no more memory than a few pages."""
    by_token = []
    for windows in _passes(sample.windows):
        # No scored token sees the padding, which comes after it.
        padded = [[*it.tokens, *[0] * (len(windows[0].tokens) - len(it.tokens))] for it in windows]
        logits = zip(original.all_logits(padded), quantised.all_logits(padded), windows, strict=True)
        by_token += [_by_token(p[_before(window)], q[_before(window)], window) for p, q, window in logits]
        del logits
    return _mean(sample.label, by_token)


def measure_cache_quality(model: Upstream, sample: Sample) -> dict[int, Quality]:
    """By each window's length: `model`, which rounds its cache, against the same with a cache that does not."""
    found = {}
    for window in sample.windows:
        exact, rounded = (it.logits_at(window.tokens, _before(window), True) for it in (model.caching({}), model))
        found[len(window.tokens)] = _mean(sample.label, [_by_token(exact, rounded, window)])
    return found


def _before(window: Window) -> list[int]:
    """The places whose logits predict the scored tokens."""
    return [place - 1 for place in window.scored]


def _mean(label: str, by_token: list[Tensor]) -> Quality:
    divergence, agreement, *surprises = (scores := torch.cat(by_token, dim=1)).double().mean(1)
    perplexities = (float(surprise.exp()) for surprise in surprises)
    return Quality(label, scores.shape[1], float(divergence), float(agreement), *perplexities)


def _passes(windows: Sequence[Window]) -> Iterator[list[Window]]:
    """The longest comes first in each."""
    ordered, first = sorted(windows, key=lambda it: -len(it.tokens)), 0
    while first < len(ordered):
        count = PASS_TOKENS // len(ordered[first].tokens)
        yield ordered[first : first + count]
        first += count


def _by_token(original: Tensor, quantised: Tensor, window: Window) -> Tensor:
    """In the order of `Quality`, from the logits before each scored token."""
    p, q = original.log_softmax(-1), quantised.log_softmax(-1)
    following = torch.tensor([window.tokens[place] for place in window.scored], device=p.device)[:, None]
    surprises = (-each.gather(1, following)[:, 0] for each in (q, p))
    return torch.stack([(p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).float(), *surprises]).cpu()
