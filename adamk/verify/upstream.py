"""The model as transformers defines it, run on an engine's own weight tensors."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from adamk.artifact.artifact import Artifact
from adamk.capture.model import as_trained, with_usual_names, without_hub_kernels
from adamk.checkpoint.tensors.interleaved import FUSED
from adamk.errors import CheckError
from adamk.graph import PACKED_COPY, Graph
from adamk.graph.codecs.packing import unpack
from adamk.graph.op import PagedState
from adamk.graph.quantised import HEAD, linears, orderings, unquantised
from adamk.measure.reference import without_tf32
from adamk.runtime import Engine
from adamk.runtime.eager.near_ties import followed
from adamk.runtime.weights.dtypes import torch_dtype
from adamk.verify.pieces import piece_tokens, short_scans

_UNGATED = {name: (name,) for name in ("up_proj", "down_proj")}
_CONVOLUTION = ".conv1d.weight"
_CACHE_KEYWORDS = ("cache", "cache_params")

Read = Callable[[str, torch.dtype], Tensor]
"""Gives a weight by its name, in a type."""
_NOISE_ALLOWED = 4
"""A gap is also a near-tie up to this many times the most that transformers' 16 bits move a score of the token."""


@dataclass(frozen=True)
class Forward:
    logits: Tensor
    """float32 [positions asked for, vocabulary]"""
    keys: tuple[Tensor, ...]
    """For each layer with attention, [kv_heads, tokens, head_dim]."""
    values: tuple[Tensor, ...]


class Following(TorchFunctionMode):
    """Answers each layer's `topk`, and leaves the softmax and the weights to the model.

    A float32 pass checks the choices. Let the 16-bit one go first: it shows how far rounding moves each token's scores.
    """

    def __init__(self, choices: Tensor, graph: Graph) -> None:
        """`choices` is [layers, tokens, top]."""
        super().__init__()
        self._choices, self._layers = choices, graph.routed_layers
        self._has_bias = bool(graph.route and "scale" in graph.route.attrs)
        self._routed = self._first = 0
        self._float32 = True
        self._router: tuple[Tensor, ...] = ()
        self._rounded: dict[tuple[int, int, int], Tensor] = {}

    def at(self, first: int, float32: bool) -> "Following":
        """For a pass that starts with this token."""
        self._routed, self._first, self._float32 = 0, first, float32
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk) and args[0].shape == self._router[2].shape:  # Others pick among groups.
            chosen = self._next_choices(args[0])
            return torch.return_types.topk((args[0].gather(1, chosen), chosen))
        result = func(*args, **(kwargs or {}))
        if func is functional.linear:
            self._router = args[0], args[1], result  # if it is the last before a topk
        return result

    def _next_choices(self, merits: Tensor) -> Tensor:
        (x, router, scores), layer = self._router, self._layers[self._routed]
        self._routed += 1
        given = self._choices[layer, self._first : self._first + len(scores)].to(scores.device, torch.long)
        if not self._float32:
            self._rounded[layer, self._first, len(scores)] = scores
            return given.clamp(0, len(router) - 1)
        moved = (self._rounded.get((layer, self._first, len(scores)), scores) - scores).abs().amax(-1)
        bias = merits - scores.sigmoid() if self._has_bias else None
        return followed(given, x, router, scores, layer, bias, _NOISE_ALLOWED * moved)


class _RoundingCache(DynamicCache):
    """Rounds keys and values as FP8 states store them. Without a config, it keeps what has left a window too."""

    def __init__(self, states: Mapping[int, PagedState], config: Any = None) -> None:
        super().__init__(config=config)
        self._states = states

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if (state := self._states.get(layer_idx)) and state.fp8:
            key_states, value_states = state.fp8[0].rounded(key_states), state.fp8[1].rounded(value_states)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


class Upstream:
    """Holds no copy of the weights, in either precision. With `read`, `weights` give only their shapes and type."""

    _states: Mapping[int, PagedState] = {}

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], read: Read | None = None) -> None:
        sample = next(iter(weights.values()))
        self._device, self._dtype = sample.device, sample.dtype
        self._read = read or partial(_converted, weights)
        self._parts = _fused_experts(weights)
        self._holds_weights = not (read or self._parts)
        self._interleaved = any(name.endswith("_bias") for name in self._parts)
        if self._parts:
            weights = _with_fused(weights, self._parts, self._interleaved)
        settings = AutoConfig.for_model(
            **copy.deepcopy({key: config[key] for key in config if key != "quantization_config"})
        )
        rope = getattr(settings, "rope_parameters", None) or {}
        self._short_context = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        # Of transformers' backends, only the eager one has a soft cap in every version.
        options = {"attn_implementation": "eager"} if getattr(settings, "attn_logit_softcapping", None) else {}
        options |= {"experts_implementation": "eager"} if self._parts else {}  # It copies no weights, in any type.
        with torch.device("meta"), without_hub_kernels():
            model = AutoModelForCausalLM.from_config(settings, dtype=sample.dtype, trust_remote_code=False, **options)  # type: ignore[no-untyped-call]
        self._model = with_usual_names(as_trained(model)).eval()
        # Its cache needs the config, to have layers for recurrent state.
        self._hybrid = model.config if any(name.endswith(_CONVOLUTION) for name in weights) else None
        self._cache_keyword = next(
            (it for it in _CACHE_KEYWORDS if it in signature(model.forward).parameters), "past_key_values"
        )
        # A table's multiplier is in no checkpoint. It is worked out before there are weights to overwrite.
        table = model.get_input_embeddings()
        for name, buffer in list(table.named_buffers()):
            setattr(table, name, torch.empty_like(buffer, dtype=torch.float32, device=self._device))
            model._init_weights(table)
        self._names = _adopt(model, weights)
        # Nor are rotary tables: their modules work them out when built off the meta device.
        for name, module in list(model.named_modules()):
            if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
                model.set_submodule(name, type(module)(config=module.config).to(self._device))

    @classmethod
    def of(cls, engine: Engine) -> "Upstream":
        """On the engine's weights, and with a cache that rounds as the engine's does."""
        group = engine.runner.group
        weights = group.whole_weights if group else engine.weights
        return cls.on_weights(engine.artifact, weights, engine.runner.cache.device).caching(engine.graph.states)

    def caching(self, states: Mapping[int, PagedState]) -> "Upstream":
        """The same model, with keys and values stored as these states say. `all_logits` stores none."""
        other = copy.copy(self)
        other._states = states
        return other

    @classmethod
    def on_weights(cls, artifact: Artifact, weights: Mapping[str, Tensor], device: torch.device) -> "Upstream":
        """Packed ones are dequantised, and divided ones read whole, as their module runs."""
        graph, config = artifact.whole_graph, artifact.model_config
        if not (graph.formats() or artifact.sharding):
            return cls(config, weights)
        plain = Dequantised(graph, weights).graph
        views = {dtype: Dequantised(graph, weights, dtype) for dtype in (torch.float32, torch_dtype(graph.dtype))}
        # Packing parts a tied head from the embedding.
        if any(name == HEAD or name.endswith(PACKED_COPY) for name in graph.formats()):
            config = {**config, "tie_word_embeddings": False}
        return cls.streamed(config, plain, device, lambda name, dtype: views[dtype][name])

    @classmethod
    def streamed(cls, config: Mapping[str, Any], graph: Graph, device: torch.device, read: Read) -> "Upstream":
        """For a 16-bit graph whose weights need never be on the device together."""
        nothing = torch.full((), torch.nan, dtype=torch_dtype(graph.dtype), device=device)
        return cls(config, {name: nothing.expand(shape) for name, shape in graph.tensors().items()}, read)

    @property
    def is_plain(self) -> bool:
        """Whether `next_logits` does only what transformers does for its users, so that its time counts."""
        return self._holds_weights and not any(state.fp8 for state in self._states.values())

    def next_logits(self, token_ids: Sequence[int]) -> Tensor:
        """What follows the tokens, from one pass in 16 bits."""
        ids, cache = torch.tensor([token_ids], device=self._device), _RoundingCache(self._states, self._hybrid)
        with torch.no_grad() if self._holds_weights else self._running(float32=False):
            return self._logits(ids, cache, 1)[0, 0].float()

    def all_logits(self, windows: Sequence[Sequence[int]]) -> Tensor:
        """In float32, [windows, tokens, vocabulary]. Each weight is read once."""
        with self._running(float32=True):
            logits: Tensor = self._model(torch.tensor(windows, device=self._device), use_cache=False).logits
        return logits

    def forward(
        self, token_ids: Sequence[int], last: int, float32: bool, following: Following | None = None
    ) -> Forward:
        """One pass over all the tokens, with the logits that follow each of the `last` ones."""
        ids = torch.tensor([token_ids], device=self._device)
        cache = _RoundingCache(self._states, self._hybrid)
        with self._running(float32), following.at(0, float32) if following else nullcontext():
            logits = self._logits(ids, cache, last)
        layers: list[Any] = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
        keys, values = tuple(layer.keys[0] for layer in layers), tuple(layer.values[0] for layer in layers)
        return Forward(logits[0].float(), keys, values)

    def logits_at(
        self, token_ids: Sequence[int], positions: Sequence[int], float32: bool, following: Following | None = None
    ) -> Tensor:
        """What follows each of the ascending `positions`, if the text ended there."""
        if self._short_context is None:
            size = piece_tokens(self._model.config, positions[-1] + 1, self._hybrid is not None)
            return self._in_pieces(token_ids, positions, float32, following, size)
        # Longrope goes by the length of what transformers is given, so short and long texts each get one pass.
        groups = (list(group) for _, group in groupby(positions, self._short_context.__gt__))
        return torch.cat([self._in_pieces(token_ids, group, float32, following, group[-1] + 1) for group in groups])

    def _in_pieces(
        self, token_ids: Sequence[int], positions: Sequence[int], float32: bool, following: Following | None, size: int
    ) -> Tensor:
        """So that a long text takes little memory."""
        cache, found = _RoundingCache(self._states, self._hybrid), []
        with self._running(float32):
            for first in range(0, positions[-1] + 1, size):
                ids = torch.tensor([token_ids[first : first + size]], device=self._device)
                kept = [position - first for position in positions if 0 <= position - first < size]
                keep = torch.tensor(kept or [0], device=self._device)
                with following.at(first, float32) if following else nullcontext():
                    logits = self._logits(ids, cache, keep)
                found.append(logits[0, : len(kept)].float())
        return torch.cat(found)

    def _logits(self, ids: Tensor, cache: DynamicCache, keep: int | Tensor) -> Tensor:
        logits: Tensor = self._model(ids, use_cache=True, logits_to_keep=keep, **{self._cache_keyword: cache}).logits
        return logits

    @contextmanager
    def _running(self, float32: bool) -> Iterator[None]:
        """Each module has its weights, in the type that is asked for, for as long as it runs."""
        dtype = torch.float32 if float32 else self._dtype
        resting: dict[nn.Parameter, Tensor] = {}

        def lend(module: nn.Module, *_: object) -> None:
            for parameter in _own_parameters(module):
                resting.setdefault(parameter, parameter.data)
                name = self._names[parameter]
                parts = [self._read(part, dtype) for part in self._parts.get(name, [name])]
                parameter.data = _joined(parts, self._interleaved) if name in self._parts else parts[0]

        def restore(module: nn.Module, *_: object) -> None:
            for parameter in _own_parameters(module):
                parameter.data = resting.pop(parameter, parameter.data)

        with torch.no_grad(), without_tf32(), short_scans(self._model), ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lend))
                hooks.enter_context(module.register_forward_hook(restore, always_call=True))
            yield


def _own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """A mixer may read its convolution's weights without running that module, so they count as the mixer's.

    The layer around a mixer may ask for the type of its norm's gain, and Mamba-2 for that of its output matrix.
    """
    convolutions = [it for it in module.children() if isinstance(it, nn.Conv1d)]
    owners = [] if isinstance(module, nn.Conv1d) else [module, *convolutions]
    owners += [module.get_submodule("norm")] if hasattr(module, "mixer") and hasattr(module, "norm") else []
    owners += [module.get_submodule("lm_head")] if hasattr(module, "backbone") else []
    return [parameter for owner in owners for parameter in owner.parameters(recurse=False)]


def _converted(weights: Mapping[str, Tensor], name: str, dtype: torch.dtype) -> Tensor:
    return weights[name].to(dtype)


def _fused_experts(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """The stacks, or their biases, that make up each of transformers' tensors of experts."""
    stacks = (name for name, tensor in weights.items() if tensor.ndim == 3 and not name.endswith(_CONVOLUTION))
    stems = {name.rsplit(".", 2)[0] for name in stacks}
    return {
        f"{stem}.{name}{suffix}": [f"{stem}.{it}.{kind}" for it in parts]
        for stem in stems
        for name, parts in (FUSED if f"{stem}.gate_proj.weight" in weights else _UNGATED).items()
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
        if f"{stem}.{parts[0]}.{kind}" in weights
    }


def _joined(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    """checkpoint/tensors/interleaved.py describes that layout."""
    if not parts[1:]:
        whole = parts[0]
    else:
        whole = torch.stack(list(parts), dim=2).flatten(1, 2) if interleaved else torch.cat(list(parts), dim=1)
    return whole.mT if interleaved and whole.ndim == 3 else whole


def _with_fused(
    weights: Mapping[str, Tensor], fused: Mapping[str, Sequence[str]], interleaved: bool
) -> dict[str, Tensor]:
    """In place of the stacks, tensors that have only the shape and the type."""
    found = dict(weights)
    for name, parts in fused.items():
        own = [found.pop(part) for part in parts]
        shape = _joined([torch.empty(it.shape, device="meta") for it in own], interleaved).shape
        found[name] = own[0].new_empty(()).expand(shape)
    return found


def _adopt(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[Tensor, str]:
    """Gives each parameter's name in `weights`. transformers decides what is tied: of two names, the first counts."""
    adopted: dict[Tensor, str] = {}
    for name, buffer in list(model.named_buffers()):
        if name in weights:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(buffer, requires_grad=False))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    if odd := sorted(set(names.values()) ^ set(weights)):
        owner = "the artifact" if odd[0] in weights else "transformers"
        raise CheckError(f"The artifact's graph is not its model's: only {owner} uses {odd[0]}. Build it again.")
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        tensor = weights[names[id(parameter)]]
        if tensor.shape != parameter.shape:
            raise CheckError(
                f"The artifact's graph is not its model's: {name} is {list(tensor.shape)} in it, "
                f"and {list(parameter.shape)} in transformers. Build it again."
            )
        owner, _, attribute = name.rpartition(".")
        own = nn.Parameter(tensor, requires_grad=False)
        setattr(model.get_submodule(owner), attribute, own)
        adopted[own] = names[id(parameter)]
    return adopted


class Dequantised(Mapping[str, Tensor]):
    """The tensors of `self.graph`, under a checkpoint's names and in its order of columns.

    Each is worked out in `dtype` when it is asked for, and none is kept. A packed tied head is `lm_head.weight`.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> None:
        self.graph = unquantised(graph, untie=True)
        self._weights = weights
        self._dtype = dtype
        self._shapes = self.graph.tensors()
        self._formats = graph.formats()
        self._names = {name: weight.name for name, weight, layer in linears(graph) if layer is None}
        self._orders = {name: order for order, it in orderings(graph).items() for name in (*it.gains, *it.matrices)}

    def __getitem__(self, name: str) -> Tensor:
        shape, name = self._shapes[name], self._names.get(name, name)
        tensor, form = self._weights[name], self._formats.get(name)
        values = unpack(tensor, form, shape, self._dtype) if form else tensor.to(self._dtype)
        return values[..., self._weights[self._orders[name]].argsort()] if name in self._orders else values

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
