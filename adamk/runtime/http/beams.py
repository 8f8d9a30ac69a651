"""Reads a request's beam search, and refuses the parameters that a search would have to pass over."""

from adamk.artifact.artifact import Artifact
from adamk.runtime.http.problems import invalid, unsupported
from adamk.runtime.http.schema import Body, ChatBody, CompletionBody
from adamk.runtime.serving.api import Beam

_IDLE = {
    "temperature": (0, 1), "top_k": (0, -1), "top_p": (1,), "presence_penalty": (0,), "frequency_penalty": (0,),
    "repetition_penalty": (1,), "min_p": (0,), "min_tokens": (0,), "logit_bias": ({},), "prompt_logprobs": (),
}  # fmt: skip
"""The values that agree with a search, which draws nothing and scores by the model's own distribution."""
_UNPLANNED_WIDTH = 32
"""A search that the kernels are too small for takes many launches a step, and its neighbours wait for them all."""


def beam_of(body: Body, artifact: Artifact) -> Beam | None:
    if not body.use_beam_search:
        if body.length_penalty not in (None, 0, 1):  # vLLM's clients send its default, which is 1.
            raise invalid("length_penalty", "length_penalty needs use_beam_search to be true.")
        return None
    asked = {name: getattr(body, name) not in (None, *idle) for name, idle in _IDLE.items()}
    asked["stop"] = any(body.stop) and not body.is_restricted
    if isinstance(body, CompletionBody):
        asked["logprobs"] = body.logprobs is not None
    elif isinstance(body, ChatBody):
        asked |= {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs > 0}
        asked["tools"] = bool(body.tools) and body.tool_choice != "none"
    for name in filter(asked.get, asked):
        raise unsupported(name, "A beam search cannot apply it. Leave out one of the two.")
    beam = Beam(body.n, body.length_penalty or 0)
    widest = max(artifact.record.deployment.beam.width or 0, artifact.largest_batch, _UNPLANNED_WIDTH)
    if beam.width > widest:
        raise invalid("n", f"This server takes beams of up to {widest}. Wider ones need a deployment with beam.width.")
    return beam
