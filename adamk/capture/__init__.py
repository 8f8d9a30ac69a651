"""From a config.json to the graph of its decode step: export the transformers model, match ops, roll the layers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import CRITICAL
from math import prod
from typing import Any

from torch.fx import Node
from transformers.utils import logging

from adamk.capture.attention import check_against_cache
from adamk.capture.decode import DecodeStep
from adamk.capture.export import export
from adamk.capture.frequencies import Rope, check_pairs, ropes_of
from adamk.capture.latent import mark_latents
from adamk.capture.layers import representatives
from adamk.capture.match import match_all
from adamk.capture.model import (
    Model,
    Unsupported,
    build_model,
    noting,
    parse_config,
    require_causal,
    require_separate_layers,
)
from adamk.capture.recurrent import mark_mixers
from adamk.capture.roll import roll
from adamk.capture.trace import Match, shape_of
from adamk.errors import InputError
from adamk.graph import Graph, Op
from adamk.graph.default_type import in_float32
from adamk.spec import DType


def capture(config: Mapping[str, Any], dtype: DType, max_context: int = 1) -> Graph:
    """`max_context` matters only to longrope."""
    try:
        return _capture(config, dtype, max_context)
    except Unsupported as error:
        raise InputError(
            f"config.json: model_type {config.get('model_type')!r} cannot be compiled: {error}\n"
            "adamk compiles decoders built like Llama, Mistral, Mixtral, Qwen, Granite, Phi-3, Falcon and Gemma; "
            "docs/models.md lists what it supports, and docs/extending.md shows how to add an op."
        ) from error


def obstacles_to(config: Mapping[str, Any]) -> list[str]:
    """The clauses of `capture`'s refusal. Empty if there is none."""
    obstacles: list[str] = []
    with noting(obstacles):
        _capture(config, "bf16", 1)
    return list(dict.fromkeys(obstacles))


def _capture(config: Mapping[str, Any], dtype: DType, max_context: int) -> Graph:
    obstacles: list[str] = []
    with _quiet(), in_float32(), noting(obstacles):
        parsed, ropes = parse_config(config), None
        with noting(obstacles):
            ropes = ropes_of(parsed.get_text_config(), max_context)
        require_separate_layers(parsed.get_text_config())
        model = build_model(parsed)
        with noting(obstacles):
            require_causal(model)
        graph = capture_model(model, ropes, dtype)
        if not obstacles:
            return graph
    raise Unsupported(*obstacles)


def capture_model(model: Model, ropes: tuple[Rope, ...] | None, dtype: DType) -> Graph:
    """Uses the model up: the layers that need no export are emptied. `ropes` is None if they are refused already."""
    mark_mixers(model)
    mark_latents(model)
    module = DecodeStep(model.module, with_cache=True)
    try:
        stand_ins = representatives(model, module)
    except Unsupported:
        _name_missing_ops(model, ropes)
        raise
    trace = export(model, module, stand_ins, ropes)
    matches, obstacles = match_all(trace)
    graph = None
    if not obstacles:
        with noting(obstacles):
            graph = roll(trace, matches, stand_ins.layers, dtype)
            check_against_cache(model, {layer: state.window for layer, state in graph.states.items()})
    with noting(obstacles):
        check_pairs(model.config, ropes or (), [it.attrs for it in matches.values() if it.kind == "rope"])
    if obstacles or not graph:
        raise Unsupported(*obstacles, *_sizes_beyond_kernel(matches))
    return graph


def _sizes_beyond_kernel(matches: Mapping[Node, Match]) -> Iterator[str]:
    """Later passes would refuse these, once the other obstacles were out of the way."""
    ops = [Op(it.kind, (), "", prod(shape_of(node)), it.weights, it.attrs) for node, it in matches.items()]
    yield from filter(None, (op.definition.beyond_kernel(op) for op in ops))


def _name_missing_ops(model: Model, ropes: tuple[Rope, ...] | None) -> None:
    """A model that cannot take our cache, such as a recurrent one, may trace without. Its ops make a better refusal."""
    module = DecodeStep(model.module, with_cache=False)
    try:
        trace = export(model, module, representatives(model, module), ropes)
    except Unsupported:
        return
    matches, obstacles = match_all(trace)
    if obstacles:
        raise Unsupported(*obstacles, *_sizes_beyond_kernel(matches))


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
