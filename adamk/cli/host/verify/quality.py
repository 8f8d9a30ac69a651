"""What quantised weights and a quantised cache cost."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.cli.host.verify.findings import show
from adamk.errors import CheckError, InputError

if TYPE_CHECKING:
    from adamk.runtime import Engine


def check_quality_options(args: Namespace, artifact: Artifact) -> None:
    """Before the weights load, which takes a while."""
    if not (flag := "--original" if args.original else "--text" if args.text else _threshold(args)):
        return
    if not (artifact.graph.formats() or (artifact.graph.caches_fp8 and not args.original)):
        raise InputError(f"{flag} is for measuring what quantisation costs, and {artifact.name} has 16-bit weights.")
    if args.weights == "random" or args.engine:
        raise InputError(f"{flag} does not go with {'--engine' if args.engine else '--weights random'}. Leave one out.")

    from adamk.verify.quality import open_original
    from adamk.verify.samples import read_records

    if args.text:
        read_records(args.text)
    if args.original:
        open_original(artifact, args.original)


def verify_quality(args: Namespace, engine: Engine) -> None:
    from adamk.bench.results import as_json
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_quality, open_original, original_model
    from adamk.verify.samples import sample_of
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return show(args, "quality", "its cost is not measured on random weights", {"quantization": None})
    artifact = engine.artifact
    found = find_weights(artifact, args.weights)
    folder, stored = open_original(artifact, args.original) if args.original else (found.folder, found.tensors)
    if not (original := original_model(artifact, folder, stored, engine.runner.cache.device)):
        text = "its cost is not measured, as the checkpoint came quantised; --original DIR gives the 16-bit one"
        if flag := _threshold(args):
            raise InputError(f"{flag} cannot be checked: {text}.")
        return show(args, "quality", text, {"quantization": None})
    tokenizer = TokenizerSource(artifact, found).at_hand()
    sample = sample_of(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    _require_text(args, sample.label)
    quality = measure_quality(original, Upstream.of(engine), sample)
    show(args, "quality", quality.describe("the 16-bit weights"), {"quantization": as_json(quality)})
    if faults := quality.faults(args.max_kl, args.min_agreement):
        raise CheckError(" ".join([*faults, "Use more bits, or a checkpoint that was calibrated on such text."]))


def verify_cache_quality(args: Namespace, engine: Engine) -> None:
    from adamk.bench.results import as_json
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_cache_quality
    from adamk.verify.samples import long_texts
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return show(args, "cache", "its cost is not measured on random weights", {"cache_quantization": None})
    artifact, found, faults = engine.artifact, [], []
    tokenizer = TokenizerSource(artifact, find_weights(artifact, args.weights)).at_hand()
    sample = long_texts(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    _require_text(args, sample.label)
    for context, quality in measure_cache_quality(Upstream.of(engine), sample).items():
        found.append({"context": context} | as_json(quality))
        text = f"at {context:,} tokens: {quality.describe('an exact cache')}"
        show(args, "cache", text, {"cache_quantization": found})
        faults += [f"At {context:,} tokens: {fault}" for fault in quality.faults(args.max_kl, args.min_agreement)]
    if faults:
        raise CheckError(" ".join([*faults, "Leave model.cache_quantization out."]))


def _threshold(args: Namespace) -> str | None:
    return "--max-kl" if args.max_kl is not None else "--min-agreement" if args.min_agreement is not None else None


def _require_text(args: Namespace, label: str) -> None:
    from adamk.verify.samples import RANDOM_TOKENS

    if label == RANDOM_TOKENS and (flag := _threshold(args)):
        raise InputError(f"{flag} means nothing on random tokens. Give --text FILE, and weights with their tokenizer.")
