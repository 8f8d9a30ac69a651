"""The files in a release's folder, and how commands are run on them."""

import hashlib
import json
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch

from adamk.artifact import helpers, kernel
from adamk.cli.main import main
from adamk.config import load_gpu
from tests.tune.synthetic import H100, Inline, SyntheticCard

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
FILE, LOCK, RECORD, EXPORT = "sample.yaml", "sample.lock", "sample.tuning.yaml", "sample.tar"
SHARDED = "sharded.tar"
"""A second artifact: a mixture of experts on two cards, without weights."""
FEATURED = "featured.tar"
"""Since 0.2.0, a third: with a draft model, an adapter, beams, a catalogue, a trace, packing and an FP8 cache."""
PROMPT, FORCED = [1, 17, 40, 99], [200, 5, 64]


def run(*words, code=0):
    """A command's JSON."""
    with redirect_stdout(StringIO()) as output:
        found = main([*map(str, words), "--json"])
    assert found == code, output.getvalue()
    return json.loads(output.getvalue())


def tune(*words):
    def open_card(_, overrides, file):
        return load_gpu(overrides, file, H100), SyntheticCard()

    with (
        patch("adamk.cli.build.tune._open_card", open_card),
        patch("adamk.tune.lab.workers", lambda: nullcontext(Inline())),
    ):
        return run("tune", "--no-calibrate", "--budget", 1, *words)


def device_layouts():
    """What cubins were compiled to expect of the runtime, and artifacts do not spell out."""
    structs = (helpers.Tile, helpers.UnpackArguments, helpers.Settings, helpers.Node, helpers.SamplerArguments)
    structs += (helpers.CounterArguments,)
    numbers = ("FAULT_OFFSET", "FAULT_SITE_SHIFT", "FAULT_LAYER_SHIFT", "BAD_LENGTH", "BAD_TOKEN")
    return {
        **{struct.__name__: list(struct._fields) for struct in structs},
        **{name: getattr(kernel, name) for name in numbers},
        "TILE_TOKENS": helpers.TILE_TOKENS,
    }


def tensor_digests(engine):
    """Of the weights as the cubins read them."""
    return {
        name: hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).hexdigest()
        for name, tensor in engine.weights.items()
    }
