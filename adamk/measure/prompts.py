"""A lone prompt's first token, through the serving engine and without HTTP."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.errors import CheckError
from adamk.graph import Graph
from adamk.measure.workload import scale_embedding
from adamk.runtime.runner import ModelRunner
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Event, Options, Request, Sampling
from adamk.runtime.serving.service import ThreadedService
from adamk.runtime.weights.given import random_weights
from adamk.runtime.weights.lossless import FrozenWeights


@dataclass(frozen=True)
class Prompter:
    service: ThreadedService
    delivered: SimpleQueue[Sequence[Event]]

    @property
    def runner(self) -> ModelRunner:
        """It is idle between prompts."""
        assert self.service.parts
        return self.service.parts.executor.runner

    def first_token(self, prompt: Sequence[int], sampling: Sampling | None = None) -> Event:
        self.service.submit([Request("prompt", prompt, 1, sampling or Sampling())])
        while not (events := self.delivered.get()):
            pass
        if events[0].error:
            raise CheckError(f"A prompt of {len(prompt):,} tokens failed. {events[0].error}")
        return events[0]


def weights_of(graph: Graph, device: torch.device) -> FrozenWeights:
    """Random ones, under which tokens differ enough to choose different experts."""
    weights = random_weights(graph, device)
    scale_embedding(graph, weights)
    return FrozenWeights(weights)


@contextmanager
def prompting(artifact: Artifact, weights: Mapping[str, Tensor], device: torch.device) -> Iterator[Prompter]:
    """No prefix is reused, so a prompt that comes again is really prefilled again."""
    service = open_service(artifact, weights, device, Options(prefix_reuse=False))
    assert isinstance(service, ThreadedService)
    prompter = Prompter(service, SimpleQueue())
    try:
        service.start(prompter.delivered.put)
        yield prompter
    finally:
        service.close()
