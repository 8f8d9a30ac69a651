"""`adamk serve`: the APIs of OpenAI and Anthropic in front of an artifact."""

from __future__ import annotations

import gc
import logging
import os
import re
import signal
import sys
import traceback
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from adamk.artifact.artifact import Artifact
from adamk.cli.host.engines import ENGINES, require_suitable_flags, serve_with_engine
from adamk.cli.options import add_artifact_options, add_engine_options, opened_artifact, path, seconds, whole_number
from adamk.cli.terminal.output import print_error, print_note
from adamk.errors import AdamkError, InputError
from adamk.store.places import mark

if TYPE_CHECKING:
    from adamk.checkpoint.tokenizer import Tokenizer
    from adamk.cli.host.catalogues import CatalogueLoader
    from adamk.runtime.http.server import Server
    from adamk.runtime.http.settings import Settings
    from adamk.runtime.serving.api import Options, Service

_KEY_VARIABLE = "ADAMK_API_KEY"
_COUNT = whole_number(1)
_LIMITS = {
    "max_queue": (256, whole_number(0), "N", "more waiting get 429"),
    "max_body_bytes": (8 * 2**20, _COUNT, "N", "more get 413"),
    "upload_seconds": (60, seconds, "S", "a body that takes longer gets 408"),
    "max_idle_connections": (4096, _COUNT, "N", "beyond this, the longest idle is closed"),
    "drain_seconds": (25, seconds, "S", "how long open requests may take after SIGTERM"),
}
"""Each option's default, type, metavar and help. The parser has no default, so --engine can tell which were given."""


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    add_engine_options(parser)

    add = parser.add_argument_group("server").add_argument
    add("--host", type=_word, default="127.0.0.1", help="0.0.0.0 takes other machines' requests (default: %(default)s)")
    add("--port", type=whole_number(0, 65535), default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add(
        "--served-model-name",
        type=_word,
        action="append",
        metavar="NAME",
        help="what requests call the model; repeat it for aliases (default: the artifact's name)",
    )
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"required of all but probes and metrics; repeat it for tenants (default: ${_KEY_VARIABLE}, one a line)",
    )
    for name, (default, convert, metavar, meaning) in _LIMITS.items():
        add(f"--{name.replace('_', '-')}", type=convert, metavar=metavar, help=f"{meaning} (default: {default})")
    add(
        "--choice-list",
        type=_named_file,
        action="append",
        default=[],
        metavar="NAME=FILE",
        help='a catalogue that a request with "choice_list": "NAME" is restricted to; SIGHUP reads it again',
    )
    add("--no-request-log", action="store_true", help="do not log a line for each request")

    add = parser.add_argument_group("engine").add_argument
    add("--max-batch", type=_COUNT, metavar="N", help="default: the largest batch that meets the artifact's SLO")
    add("--cache-tokens", type=_COUNT, metavar="N", help="the KV pool's size (default: a full batch, and prefixes)")
    add("--chunk-tokens", type=_COUNT, metavar="N", help="the most prompt tokens in one pass of prefill")
    add("--long-chunk-tokens", type=_COUNT, metavar="N", help="the same for one prompt, while nothing decodes")
    add("--stall-seconds", type=seconds, metavar="S", help="a step that takes longer fails the server")
    add(
        "--share-prefixes",
        action="store_true",
        help="for one tenant: all requests with a key reuse each other's prefixes",
    )
    add("--no-prefix-reuse", action="store_true", help="do not share pages between prompts that start alike")
    add("--no-cuda-graphs", action="store_true", help="prefill without CUDA graphs: a quicker start, a slower prefill")

    add = parser.add_argument_group("another engine").add_argument
    add("--engine", choices=tuple(ENGINES), help="run TensorRT-LLM's or vLLM's server, with the plugin in it")
    add("--engine-arg", action="append", metavar="WORD", help="for that server, as in --engine-arg=--seed=1; repeats")
    add("--allow-fallback", action="store_true", help="if the plugin declines, let that server go on without it")


def execute(args: Namespace) -> None:
    # Until it is ready there is nothing to drain. A container's first process has no default for this signal.
    previous = {signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: os._exit(0))}
    previous |= {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGHUP)}
    try:
        keys = _api_keys(args)  # Before a pull takes its time.
        require_suitable_flags(args, has_key=bool(keys))
        if args.engine:
            if keys[1:]:
                raise InputError("Another engine shares its prefix cache among all keys. Give --engine one API key.")
            serve_with_engine(args, keys[0] if keys else None)
        with opened_artifact(args) as artifact:
            _serve(artifact, args)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def settings_of(args: Namespace, artifact: Artifact) -> Settings:
    from adamk.runtime.http.settings import Settings

    names = tuple(dict.fromkeys(args.served_model_name or [artifact.name]))
    if args.upload_seconds == 0:
        raise InputError("--upload-seconds must be above 0.")
    if args.share_prefixes and args.no_prefix_reuse:
        raise InputError("--share-prefixes asks for the reuse that --no-prefix-reuse turns off. Give one of them.")
    queue, body, upload, idle, drain = (_limit(args, name) for name in _LIMITS)
    keys = _api_keys(args)
    return Settings(names, args.host, args.port, keys, queue, body, drain, args.share_prefixes, upload, idle)


def _options_of(args: Namespace) -> Options:
    from adamk.runtime.serving.api import Options

    if args.stall_seconds == 0:
        raise InputError("--stall-seconds must be above 0.")
    given = {
        "max_queue": _limit(args, "max_queue"), "max_batch": args.max_batch, "cache_tokens": args.cache_tokens,
        "chunk_tokens": args.chunk_tokens, "stall_s": args.stall_seconds, "prefix_reuse": not args.no_prefix_reuse,
        "cuda_graphs": not args.no_cuda_graphs, "long_chunk_tokens": args.long_chunk_tokens,
    }  # fmt: skip
    return Options(**{name: value for name, value in given.items() if value is not None})


def load(server: Server, artifact: Artifact, args: Namespace, catalogues: CatalogueLoader) -> list[str]:
    """Makes the server ready, and returns the notes."""
    import torch

    from adamk.catalogue.encoder import ItemEncoder
    from adamk.runtime.serving import open_service

    service = open_service(artifact, args.weights, args.device, _options_of(args))
    tokenizer, notes = _tokenizer(service, args.weights == "random")
    gpu_bytes = None if args.device == "cpu" else partial(torch.cuda.memory_reserved, args.device)
    notes = server.start(service, tokenizer, gpu_bytes) + notes
    encoder = ItemEncoder(tokenizer, artifact.graph.vocabulary, service.end_tokens, artifact.max_context)
    server.offer(catalogues.load(encoder))
    return notes


def _serve(artifact: Artifact, args: Namespace) -> None:
    from adamk.cli.host.catalogues import CatalogueLoader
    from adamk.runtime.http.problems import logger, requests_logger
    from adamk.runtime.http.server import Server

    if catalogues := CatalogueLoader(artifact, args):
        signal.signal(signal.SIGHUP, lambda *_: catalogues.ask())
    server = Server(artifact, settings_of(args, artifact))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    requests_logger.disabled = args.no_request_log
    try:
        logger.info("Loading %s (%s). %s answers 503 until it is ready.", artifact.name, artifact.digest, server.url)
        for note in load(server, artifact, args, catalogues):
            print_note(note)
        # A full collection over the objects of torch and transformers would hold every stream up for 100 ms.
        gc.collect()
        gc.freeze()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        mark("served", artifact.digest)  # Only now, or failed starts would push the last good one out of the store.
        server.open()
        if catalogues:
            catalogues.follow(server.offer)
        logger.info("Ready at %s, as the model %s.", server.url, server.state.settings.names[0])
        failure = server.wait()
    finally:
        server.close()
        logger.removeHandler(handler)
    if failure:
        _abort(failure)


def _tokenizer(service: Service, random_weights: bool) -> tuple[Tokenizer, list[str]]:
    from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer

    if not random_weights:
        return service.tokenizers.require("Serving", other_way=""), []
    if tokenizer := service.tokenizers.at_hand():
        return tokenizer, []
    return stand_in_tokenizer(service.artifact.graph.vocabulary), ["No tokenizer is at hand, so a stand-in is used."]


def _abort(failure: Exception) -> NoReturn:
    """An orderly exit frees the GPU's memory, and would wait for ever behind a kernel that hangs."""
    if not isinstance(failure, AdamkError):
        traceback.print_exception(failure)
    print_error(f"The engine has failed, so the server stops. {failure}")
    sys.stderr.flush()
    os._exit(failure.exit_code if isinstance(failure, AdamkError) else AdamkError.exit_code)


def _limit(args: Namespace, name: str) -> Any:
    return _LIMITS[name][0] if getattr(args, name) is None else getattr(args, name)


def _api_keys(args: Namespace) -> tuple[str, ...]:
    """An unset shell variable or an empty secret must not leave the API open."""
    where, given = "--api-key", args.api_key or []
    if not given and (lines := os.getenv(_KEY_VARIABLE)) is not None:
        where, given = _KEY_VARIABLE, [line for line in lines.splitlines() if line.strip()] or [""]
    keys = tuple(key.strip() for key in given)
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError(f"{where} must be visible ASCII without spaces, and not empty. For no key, leave it unset.")
    return keys


def _word(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ArgumentTypeError("it must be printable, and not empty")
    return text


def _named_file(text: str) -> tuple[str, Path]:
    name, equals, file = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"{text!r} is not NAME=FILE")
    return name, path(file)
