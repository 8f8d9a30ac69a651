"""A server whose model says what a test tells it to, in one of the families' formats."""

import json
from contextlib import contextmanager

from tests.checkpoint.dialects import FAMILIES
from tests.graphs import decoder
from tests.http.harness import Scripted, running
from tests.runtime.samples import write_artifact

OSLO, ROME = {"city": "Oslo"}, {"city": "Rome 聪", "days": 2}
CALLS = "<think>\nTwo cities.\n</think>\n\nLet me look." + "".join(
    f"\n<tool_call>\n{json.dumps({'name': 'weather', 'arguments': it}, ensure_ascii=False)}\n</tool_call>"
    for it in (OSLO, ROME)
)
"""In the family hermes."""


@contextmanager
def scripted(folder, checkpoint, *flags, family="hermes"):
    """The server gets `says(text)`, and `prompt()`, which is the text of the last request's."""
    tokenizer = FAMILIES[family].tokenizer(folder / "tokenizer")
    service = Scripted(write_artifact(folder, checkpoint, decoder(vocabulary=320), max_context=2048))
    with running(service.artifact, "--served-model-name", "m", *flags, service=service, tokenizer=tokenizer) as served:
        served.service, served.tokenizer = service, tokenizer
        served.says = lambda text: setattr(service, "script", [*tokenizer.encode(text, special_tokens=False), 2])
        served.prompt = lambda: tokenizer.literal.decode(service.requests[0].prompt)
        yield served
