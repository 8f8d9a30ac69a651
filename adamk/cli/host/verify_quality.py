"""The part of `adamk verify` that reports what quantisation costs. No figure fails it: the operator judges them."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from adamk.cli.options import Once, path
from adamk.errors import InputError

if TYPE_CHECKING:
    from adamk.artifact.artifact import Artifact
    from adamk.runtime import Engine


def add_quality_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--original", type=path, action=Once, metavar="DIR", help="the 16-bit checkpoint that a quantised one came from"
    )
    parser.add_argument(
        "--text", type=path, action=Once, metavar="FILE", help="measure the cost of quantisation on this text"
    )


def check_quality_options(args: Namespace, artifact: Artifact) -> None:
    """Before the weights load, which takes a while."""
    if not (flag := "--original" if args.original else "--text" if args.text else None):
        return
    if not artifact.graph.formats():
        raise InputError(f"{flag} is for measuring what quantisation costs, and {artifact.name} has 16-bit weights.")
    if args.weights == "random" or args.engine:
        raise InputError(f"{flag} does not go with {'--engine' if args.engine else '--weights random'}. Leave one out.")

    from adamk.verify.quality import read_text

    if args.text:
        read_text(args.text)
    if args.original:
        from adamk.verify.quality import open_original

        open_original(artifact, args.original)


def verify_quality(args: Namespace, engine: Engine, report: Callable[[str, str, dict[str, Any]], None]) -> None:
    from adamk.bench.row import json_number
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_quality, open_original, original_model, sample_of
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return report("quality", "its cost is not measured on random weights", {"quantization": None})
    artifact = engine.artifact
    found = find_weights(artifact, args.weights)
    folder, stored = open_original(artifact, args.original) if args.original else (found.folder, found.tensors)
    if not (original := original_model(artifact, folder, stored, engine.runner.cache.device)):
        text = "its cost is not measured, as the checkpoint came quantised; --original DIR gives the 16-bit one"
        return report("quality", text, {"quantization": None})
    tokenizer = TokenizerSource(artifact, found).at_hand()
    sample = sample_of(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    quality = measure_quality(original, Upstream.of(engine), sample)
    text = (
        f"KL divergence {quality.kl_divergence:.3g} from the 16-bit weights, top-1 agreement "
        f"{quality.top1_agreement:.1%}, perplexity {quality.perplexity:.4g} against {quality.original_perplexity:.4g}, "
        f"over {quality.tokens:,} predictions on {quality.text}"
    )
    figures = {key: json_number(each) if isinstance(each, float) else each for key, each in asdict(quality).items()}
    report("quality", text, {"quantization": figures})
