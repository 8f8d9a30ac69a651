"""Captures a config, and runs the graph beside transformers."""

import json
from functools import cache
from math import ceil
from pathlib import Path

import pytest
import torch

from adamk.checkpoint import open_checkpoint
from adamk.passes.capture import Capture
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.scheduling.rows import Row
from adamk.spec import GpuSpec, ModelSpec, Target

_CARD = GpuSpec("card", "A card", "8.9", 92, 101376, 65536, 48 << 30, 864.0, 119.5, "cp.async")
_PUBLISHED = Path(__file__).parents[3] / "shared" / "configs"


def run_pass(model, dtype="bf16"):
    return Capture().run(open_checkpoint(model), Target(_CARD, dtype, (1,), 64))


def capture_folder(folder):
    return run_pass(ModelSpec("test", source=str(folder)))


def capture_config(config):
    return _capture_text(json.dumps(config, sort_keys=True))


@cache
def _capture_text(text):
    return run_pass(ModelSpec("test", architecture=json.loads(text)))


def published(name):
    path = _PUBLISHED / name / "config.json"
    if not path.exists():
        pytest.skip("needs the published configs, which are kept outside the repository")
    return json.loads(path.read_text())


def distance(graph, model, length=20):
    """The worst relative distance of the graph's decoded logits from transformers', over every length to `length`."""
    tokens = torch.randint(graph.vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = model(tokens[None], use_cache=False).logits[0]
    pages = ceil(length / 16)
    interpreter = Interpreter(graph, model.state_dict(), PagedCache(graph, pages, 16, "cpu", torch.float32))
    found = torch.cat([interpreter.forward([Row([it], at, range(pages))]) for at, it in enumerate(tokens.tolist())])
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
