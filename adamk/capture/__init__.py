"""From a config.json to the graph of its decode step: export the transformers model, match ops, roll the layers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import CRITICAL
from typing import Any

from transformers.utils import logging

from adamk.capture.attention import check_against_cache
from adamk.capture.decode import DecodeStep
from adamk.capture.export import export
from adamk.capture.frequencies import Rope, ropes_of
from adamk.capture.layers import representatives
from adamk.capture.match import match_all
from adamk.capture.model import Model, Unsupported, build_model, parse_config
from adamk.capture.roll import roll
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.spec import DType


def capture(config: Mapping[str, Any], dtype: DType, max_context: int = 1) -> Graph:
    """`max_context` matters only to longrope."""
    try:
        with _quiet():
            parsed = parse_config(config)
            ropes = ropes_of(parsed.get_text_config(), max_context)
            return capture_model(build_model(parsed), ropes, dtype)
    except Unsupported as error:
        raise InputError(
            f"config.json: model_type {config.get('model_type')!r} cannot be compiled: {error}\n"
            "adamk compiles decoders built like Llama, Mistral, Mixtral, Qwen, Granite, Phi-3, Falcon and Gemma; "
            "docs/models.md lists what it supports, and docs/extending.md shows how to add an op."
        ) from error


def capture_model(model: Model, ropes: tuple[Rope, ...], dtype: DType) -> Graph:
    """Uses the model up: the layers that need no export are emptied."""
    module = DecodeStep(model.module, with_cache=True)
    try:
        stand_ins = representatives(model, module)
    except Unsupported:
        _name_missing_ops(model, ropes)
        raise
    trace = export(model, module, stand_ins, ropes)
    graph = roll(trace, match_all(trace), stand_ins.layers, dtype)
    check_against_cache(model, [state.window for state in graph.states.values()])
    return graph


def _name_missing_ops(model: Model, ropes: tuple[Rope, ...]) -> None:
    """A model that cannot take our cache, such as a recurrent one, may trace without. Its ops make a better refusal."""
    module = DecodeStep(model.module, with_cache=False)
    try:
        trace = export(model, module, representatives(model, module), ropes)
    except Unsupported:
        return
    match_all(trace)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers and torch advise on running the model, which is not what the operator is doing."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
