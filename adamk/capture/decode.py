"""One decode step of a transformers model, as a module with tensors for arguments."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache

SLOTS = 5
"""Cache entries that the traced step attends to. They start at any position, so the mask can be read anywhere."""


@torch.library.custom_op("adamk::cached", mutates_args=())
def cached(x: Tensor, layer: int) -> Tensor:
    """Marks the keys or values of a layer's cache once x is appended: [1, heads, 1, n] gives [1, heads, SLOTS, n]."""
    raise RuntimeError("adamk::cached is a marker for tracing on the meta device, and holds no data")


@cached.register_fake
def _cached_shape(x: Tensor, layer: int) -> Tensor:
    return x.new_empty(*x.shape[:-2], SLOTS, x.shape[-1])


class _MarkingCache(Cache):
    """Gives its offsets as tensors, so that the model's own mask code lands in the graph as a function of them."""

    def __init__(self, position: Tensor, first: Tensor) -> None:
        super().__init__(layers=[])
        self.position, self.first = position, first

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        return cached(keys, layer), cached(values, layer)

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self.position

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True

    def get_query_offset(self, *_: Any, **__: Any) -> Any:
        return self.position

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        return SLOTS, self.first


class _ListsAsSlices(TorchFunctionMode):
    """Runs `x[..., [i], :]` as a slice. The list would become a tensor on the meta device, and i would be lost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            match [it for it in args[1] if it is not ... and not isinstance(it, slice)]:
                case [[int() as place] as only] if type(place) is int:
                    args = args[0], tuple(slice(place, place + 1 or None) if it is only else it for it in args[1])
        return func(*args, **(kwargs or {}))


class DecodeStep(nn.Module):
    """The logits after `token` at `position`, with the cache's slots holding the positions from `first` on."""

    def __init__(self, model: nn.Module, with_cache: bool) -> None:
        super().__init__()
        self.model = model
        parameters = inspect.signature(model.forward).parameters if with_cache else ()
        # transformers renamed the argument.
        self.cache_argument = next((name for name in ("cache", "past_key_values") if name in parameters), None)

    def forward(self, token: Tensor, position: Tensor, first: Tensor) -> Any:
        state: dict[str, Any]
        if self.cache_argument:
            state = {"use_cache": True, self.cache_argument: _MarkingCache(position, first)}
        else:  # Without a mask, transformers would look for padding in data that the meta device does not have.
            state = {"use_cache": False, "attention_mask": torch.ones(1, 1, dtype=torch.long, device=token.device)}
        with _ListsAsSlices():
            return self.model(input_ids=token, position_ids=position.view(1, 1), return_dict=True, **state).logits

    @staticmethod
    def arguments() -> tuple[Tensor, ...]:
        return tuple(torch.zeros(shape, dtype=torch.long, device="meta") for shape in ((1, 1), (), ()))
