"""A Phi-3 with a short original context, and what every route must give for it on any device."""

from random import Random

import torch

from adamk.runtime.serving.api import Beam, Sampling
from tests.models import OTHER_FAMILIES, tiny_model
from tests.serving.beam_contract import assert_ranked
from tests.serving.clients import serving

SHORT, CONTEXT = 40, 96
CONFIG = OTHER_FAMILIES["phi3"] | {"original_max_position_embeddings": SHORT, "sliding_window": None}
LENGTHS = (5, SHORT - 6, SHORT - 1, SHORT, SHORT + 1, SHORT + 20)
TEXT = Random(0).choices(range(3, CONFIG["vocab_size"]), k=CONTEXT)


class Reference:
    """transformers in float32, given each length of a text anew."""

    def __init__(self, weights, margin=0):
        self.margin = margin
        self._model = tiny_model(CONFIG)
        self._model.load_state_dict({name: tensor.float().cpu() for name, tensor in weights.items()})

    def logits(self, prompt, tokens):
        """Those that each of `tokens` was chosen from."""
        with torch.no_grad():
            texts = (torch.tensor([[*prompt, *tokens[:count]]]) for count in range(len(tokens)))
            return torch.stack([self._model(text, use_cache=False).logits[0, -1] for text in texts])

    def following(self, prompt, paths):
        """The logits after each of some paths of one length."""
        with torch.no_grad():
            return self._model(torch.tensor([[*prompt, *path] for path in paths]), use_cache=False).logits[:, -1]

    def assert_greedy(self, prompt, tokens, margin):
        logits = self.logits(prompt, tokens)
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() <= margin, len(prompt)


def assert_the_engine_goes_by_each_length(engine, tolerance, margin):
    reference, prompts = Reference(engine.weights), [TEXT[:length] for length in LENGTHS]
    forced = engine.teacher_force(TEXT[: SHORT - 4], TEXT[SHORT - 4 : SHORT + 4]).cpu()
    wanted = reference.logits(TEXT[: SHORT - 3], TEXT[SHORT - 3 : SHORT + 5])
    assert ((forced - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < tolerance
    for prompt, completion in zip(prompts, engine.generate_batch(prompts, 12, ignore_eos=True), strict=True):
        assert len(completion.token_ids) == 12
        reference.assert_greedy(prompt, completion.token_ids, margin)


def assert_the_service_goes_by_each_length(artifact, weights, device, margin):
    """The prompts start alike, so pages of short and long sequences must be kept apart."""
    reference, prompts = Reference(weights), [TEXT[:length] for length in LENGTHS]
    with serving(artifact, weights, device, chunk_tokens=24) as client:
        for prompt, tokens in zip(prompts * 2, client.generate(prompts * 2, 12), strict=True):
            assert len(tokens) == 12
            reference.assert_greedy(prompt, tokens, margin)
        # The sampler's state comes through the second prefill.
        (tokens,) = client.generate([TEXT[: SHORT - 20]], 50, sampling=Sampling(presence_penalty=2))
        logits = reference.logits(TEXT[: SHORT - 20], tokens)
        for count, row in enumerate(logits):
            row[list(set(tokens[:count]))] -= 2
        assert (logits.amax(-1) - logits[range(50), tokens]).max() <= margin
        choice = TEXT[50:60]
        assert client.generate([TEXT[: SHORT - 4]], 10, choices=[choice]) == [choice]
        figures = client.service.statistics()
        assert figures.pages_used == 0 and figures.cached_prompt_tokens > 0


def assert_searches_go_by_each_length(artifact, weights, device, margin):
    """They end before the threshold, cross it at each depth, and begin after it."""
    reference, choices = Reference(weights, margin), [TEXT[50:55], [*TEXT[50:52], 7, 8], [9, 10, 11], [12]]
    with serving(artifact, weights, device, chunk_tokens=24) as client:
        requests = [
            client.request(TEXT[:length], 5, beam=Beam(3), choices=own)
            for length in range(SHORT - 5, SHORT + 2)
            for own in (None, choices)
        ]
        for request, events in zip(requests, client.run(*requests), strict=True):
            assert_ranked(reference, request, events, client.service.end_tokens)
        assert client.service.statistics().pages_used == 0
