"""A compiled kernel bound to weights and a KV pool, whoever owns them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from adamk.artifact import kernel
from adamk.artifact.kernel import LOSSLESS_COPY, Arguments, KernelInfo, cache_pointer_names, state_pointer_name
from adamk.errors import CheckError, InputError
from adamk.graph import Graph
from adamk.runtime.kv_cache import HeldWindow
from adamk.runtime.recurrent_cache import RecurrentCache
from adamk.runtime.weights.dtypes import cache_dtype, tensor_types
from adamk.runtime.weights.lossless import Copies, packed_copies

TIMEOUT_US = 2_000_000
COPY_ALIGNMENT = 16


class Launcher(Protocol):
    def resident_blocks(self, threads: int) -> int: ...

    def launch(self, blocks: int, threads: int, arguments: Sequence[int], cooperative: bool = False) -> None: ...


class Tree(NamedTuple):
    """Lets rows of a step continue other rows, as a chain or with branches. A row's length counts its ancestors."""

    ancestors: Tensor
    """int64. Bit i is set if the row comes after row i in its sequence. Row i is an earlier one, and is not idle.

    For a bidirectional graph, it is also set for the later rows that the row sees. Its length does not count those."""
    slots: Tensor
    """int32. The position in the row's table whose place its key and value take. No two rows may share a place."""


class Megakernel:
    """`keys` and `values` have a `[pages, kv_heads, page_tokens, head_dim]` tensor for each layer, in any strides.

    If the layers differ in shape, those must be contiguous, or the halves of a contiguous tensor's last axis.

    Steps share their scratch memory, so they must run one after another: on one stream, or in one CUDA graph.
    """

    def __init__(
        self,
        info: KernelInfo,
        cubin: bytes,
        graph: Graph,
        weights: Mapping[str, Tensor],
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        taps: Tensor | None = None,
        copies: Copies | None = None,
        recurrent: RecurrentCache | None = None,
        window: HeldWindow | None = None,
    ) -> None:
        """`taps`, `recurrent` and `window` are a `PagedCache`'s. It makes any packed copies that `copies` lacks."""
        self.info, self._taps, self._recurrent, self._window = info, taps, recurrent, window
        self.timeout_us = TIMEOUT_US
        self._binding = bind(info, graph, weights, keys, values, copies, recurrent, window)
        self._device = device = self._binding.pointers.device
        self._launcher = self._load(cubin)
        if (resident := self._launcher.resident_blocks(info.threads)) < info.blocks:
            raise CheckError(f"The kernel needs {info.blocks} resident blocks, and this GPU holds {resident}.")
        self._scratch = torch.zeros(info.scratch_bytes // 4, dtype=torch.int32, device=device)
        self.logits = torch.zeros((info.batch, graph.vocabulary), dtype=torch.float32, device=device)
        self.next_tokens = torch.zeros(info.batch, dtype=torch.int32, device=device)
        """The greedy token of each row, or -1 where a logit is not finite or the launch failed."""
        self._graph, self._ranks = graph, graph.ranks
        self._rank = 0
        self._peers: Tensor | None = None
        self._chains: tuple[Arguments, object] | None = None  # The last step's, if it awaits a replay, and its tensors.

    @property
    def exposed(self) -> tuple[Tensor, Tensor]:
        """The scratch and the logits, which the other ranks of a sharded graph write into."""
        return self._scratch, self.logits

    def connect(self, rank: int, peers: Sequence[tuple[int, int]]) -> None:
        """`peers` has the addresses of every rank's `exposed`, as this process sees them.

        All ranks must have connected before any steps, and must then take the same steps. After a fault, all must stop
        before any resets, and all must reset before any steps again.
        """
        own = tuple(tensor.data_ptr() for tensor in self.exposed)
        if len(peers) != self._ranks or not 0 <= rank < self._ranks or tuple(peers[rank]) != own:
            raise InputError(
                f"The kernel needs the addresses of {self._ranks} ranks, its own among them. It was given "
                f"{len(peers)}, as rank {rank}."
            )
        self._rank, self._peers = rank, torch.tensor(peers, dtype=torch.int64, device=self._device)

    def step(
        self,
        tokens: Tensor,
        lengths: Tensor,
        tables: Tensor,
        advance: bool = False,
        value_tables: Tensor | None = None,
        tree: Tree | None = None,
        seats: Tensor | None = None,
    ) -> None:
        """Queues one step. It can be captured in a CUDA graph, as all that changes is read on the device.

        `lengths` count the token being decoded, and 0 marks an idle row. With `advance`, the chosen tokens replace
        `tokens` and `lengths` grow by one; a row whose logits are not finite goes idle. `tables` serve the
        values too, unless they have `value_tables` of their own.

        `seats` say where each row's recurrent state is. With such state, a tree must consist of chains that are no
        longer than `Graph.chain_rows`, and each row's slot must be its position. `replay` must then follow.
        """
        check_inputs(self.info.batch, self._device, tokens, lengths, tables)
        if tree:
            check_tree(self.info.takes_trees, tokens, tree, advance)
        if self._ranks > 1 and self._peers is None:
            raise InputError(f"The kernel is one of {self._ranks} ranks, and is not connected to the others.")
        if value_tables is None:
            value_tables = tables
        elif _layout(value_tables) != _layout(tables):
            raise InputError("The values' tables must have the type, device, shape and strides of the keys' tables.")
        elif self._binding.shares_pages and value_tables.data_ptr() != tables.data_ptr():
            raise InputError("The layers differ in shape and each value follows its key, so one table must serve both.")
        seats = self._recurrent.seats_of(len(tokens), seats) if self._recurrent else None
        matrices = self._recurrent.matrices if self._recurrent else None
        binding, width = self._binding, tables.shape[1] // (2 if self._window else 1)
        arguments = Arguments(
            pointers=binding.pointers.data_ptr(),
            scratch=self._scratch.data_ptr(),
            tokens=tokens.data_ptr(),
            lengths=lengths.data_ptr(),
            rows=len(tokens),
            longest=min(self.info.max_context, width * self.info.page_tokens),
            key_tables=tables.data_ptr(),
            value_tables=value_tables.data_ptr(),
            table_stride=tables.stride(0) * tables.element_size(),
            page_stride=binding.page_stride,
            head_stride=binding.head_stride,
            token_stride=binding.token_stride,
            logits=self.logits.data_ptr(),
            next_tokens=self.next_tokens.data_ptr(),
            advance=int(advance),
            timeout_us=self.timeout_us,
            rank=self._rank,
            peers=0 if self._peers is None else self._peers.data_ptr(),
            ancestors=tree.ancestors.data_ptr() if tree else 0,
            slots=tree.slots.data_ptr() if tree else 0,
            taps=0 if self._taps is None else self._taps.data_ptr(),
            seats=0 if seats is None else seats.data_ptr(),
            matrices=0 if matrices is None else matrices.data_ptr(),
            window_offset=width * tables.element_size() if self._window else 0,
        )
        self._launch(arguments)
        if "replayed" in self.info.arguments:
            self._chains = (arguments, (tokens, lengths, tree, seats)) if tree else None

    def replay(self, lasts: Tensor | None = None) -> None:
        """Queues what brings recurrent state up to the rows of the last step that are kept. Nothing else needs it.

        `lasts` are int64, and name the last such row of each chain. Without them, all rows are kept. The step's
        inputs must be as they were.
        """
        if not self._chains:
            return
        (arguments, _), self._chains = self._chains, None
        if lasts is None:
            self._launch(replace(arguments, replayed=arguments.rows))
        elif (lasts.dtype, lasts.device, lasts.dim()) != (torch.int64, self._device, 1) or not lasts.is_contiguous():
            raise InputError(f"lasts must be contiguous int64 on {self._device}, with a row for each chain.")
        elif len(lasts):
            self._launch(replace(arguments, replayed=len(lasts), lasts=lasts.data_ptr()))

    def _launch(self, arguments: Arguments) -> None:
        packed = [getattr(arguments, name) for name in self.info.arguments]
        self._launcher.launch(self.info.blocks, self.info.threads, packed, cooperative=True)

    def check(self) -> None:
        """Waits for the queued steps, and raises if one failed. Later steps fail too, until `reset`."""
        if word := int(self.fault):
            raise CheckError(self.explain(word))

    @property
    def fault(self) -> Tensor:
        """One int32 on the device: 0, or a word for `explain`."""
        return self._scratch[kernel.FAULT_OFFSET // 4]

    def explain(self, word: int) -> str:
        site, rest = divmod(word & 0xFFFFFFFF, 1 << kernel.FAULT_SITE_SHIFT)
        layer, sm = divmod(rest, 1 << kernel.FAULT_LAYER_SHIFT)
        if site in (kernel.BAD_LENGTH, kernel.BAD_TOKEN):
            return f"The kernel refused its input: {self.info.waits[site]}."
        if self.info.waits[site] == kernel.FAILED_RANK:
            return "The kernel failed on another rank."
        return (
            f"The kernel gave up after {self.timeout_us / 1e6:g} s: in layer {layer}, SM {sm} was waiting for "
            f"{self.info.waits[site]}. Is something else holding part of the GPU?"
        )

    def expert_choices(self) -> Tensor:
        """The experts that the last step chose, int32 `[layers, batch, top]`."""
        if not (route := self._graph.route):
            raise InputError("The model has no experts.")
        shape = (self._graph.layers, self.info.batch, route.attrs["top"])
        return self._scratch[self.info.choices_offset // 4 :][: prod(shape)].view(shape).clone()

    def marks(self) -> Tensor:
        """A traced kernel's times in the last step, `[blocks, trace_marks]`."""
        blocks, marks = self.info.blocks, self.info.trace_marks
        return self._scratch[len(self._scratch) - blocks * marks :].view(blocks, marks).clone()

    def reset(self) -> None:
        """Clears a fault, and whatever the failed step left half done."""
        self._scratch.zero_()

    def _load(self, cubin: bytes) -> Launcher:
        from adamk.runtime.device.cuda import Function  # needs a CUDA driver

        return Function(cubin, self.info.entry, self._device, self.info.smem_bytes)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


@dataclass(frozen=True)
class Binding:
    pointers: Tensor
    page_stride: int
    head_stride: int
    token_stride: int
    tensors: tuple[Tensor, ...]
    """Held so that the addresses stay valid."""
    shares_pages: bool
    """Whether the kernel takes it for granted that a value lies in its key's page."""


def bind(
    info: KernelInfo,
    graph: Graph,
    weights: Mapping[str, Tensor],
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    copies: Copies | None = None,
    recurrent: RecurrentCache | None = None,
    window: HeldWindow | None = None,
) -> Binding:
    parts = len(graph.states)
    if len(keys) != parts or len(values) != parts:
        raise InputError(f"The KV pool has {len(keys)} layers, and the model {parts}.")
    # Without attention there is no pool, and the kernel reads no stride.
    first = keys[0] if keys else next(iter(weights.values())).new_empty((0, 0, 0, COPY_ALIGNMENT))
    paired = not graph.has_one_cache_shape and _are_paired(keys[0], values[0])
    tensors: dict[str, Tensor] = {}
    for name, (dtype, shape) in tensor_types(graph).items():
        if name not in weights:
            raise InputError(f"The weights lack {name}.")
        tensors[name] = _checked(name, weights[name], shape, dtype, first.device)
        if not weights[name].is_contiguous():
            raise InputError(f"{name} is not contiguous.")
    for (layer, state), *pools in zip(graph.states.items(), keys, values, strict=True):
        pages = window.pages if window and state.is_within(window.tokens) else max(map(len, keys))
        pool_shape = (pages, state.heads, info.page_tokens, state.head_dim)
        for name, pool in zip(cache_pointer_names(layer), pools, strict=True):
            tensors[name] = _checked(name, pool, pool_shape, cache_dtype(graph), first.device)
            if not graph.has_one_cache_shape:
                if not (_are_paired(*pools) if paired else pool.is_contiguous()):
                    raise InputError(f"{name} must be contiguous, since the layers' keys and values differ in shape.")
            elif pool.stride() != first.stride():
                raise InputError(f"{name} has strides {pool.stride()}, and the first layer's keys {first.stride()}.")
    for layer, kept in graph.recurrences.items():
        if not recurrent:
            raise InputError("The model has recurrent layers, and the cache has no state for them.")
        name, places = state_pointer_name(layer), recurrent.states[layer]
        numbers = kept.numbers if recurrent.matrices is None else prod(kept.tail)
        tensors[name] = _checked(name, places, (len(places), numbers), torch.float32, first.device)
    *strides, last = (stride * first.element_size() for stride in first.stride())
    if last != first.element_size() or any(stride % COPY_ALIGNMENT for stride in strides):
        raise InputError(f"The KV pool's strides are {first.stride()}: each head must be one aligned run of memory.")
    copies = packed_copies([info], weights, copies)
    tensors |= {name + LOSSLESS_COPY: copy.records for name, copy in copies.items()}
    held = tuple(tensors[name] for name in info.pointers)
    pointers = torch.tensor([tensor.data_ptr() for tensor in held], dtype=torch.int64, device=first.device)
    page_stride, head_stride, token_stride = strides if graph.has_one_cache_shape else (0, 0, 1 + paired)
    held += tuple(copy.spill for copy in copies.values())
    return Binding(pointers, page_stride, head_stride, token_stride, held, paired)


def _are_paired(keys: Tensor, values: Tensor) -> bool:
    """Whether each key is followed by its value, and that by the next key."""
    size, shape = keys.shape[-1], (*keys.shape[:-1], 2 * keys.shape[-1])
    follows = values.data_ptr() == keys.data_ptr() + size * keys.itemsize and values.stride() == keys.stride()
    return follows and torch.empty_strided(shape, keys.stride(), device="meta").is_contiguous()


def check_inputs(batch: int, device: torch.device, tokens: Tensor, lengths: Tensor, tables: Tensor) -> None:
    """Only what the host can see without waiting for the device. The kernel checks lengths and token ids."""
    for name, tensor, axes in (("tokens", tokens, 1), ("lengths", lengths, 1), ("tables", tables, 2)):
        if tensor.dtype != torch.int32 or tensor.device != device or tensor.dim() != axes:
            raise InputError(f"{name} must be int32 on {device}, with {axes} axes.")
        if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise InputError(f"{name} must be contiguous along its last axis.")
        if not len(tensor) == len(tokens) <= batch:
            raise InputError(f"{name} has {len(tensor)} rows, tokens {len(tokens)}, and the kernel {batch}.")


def check_tree(takes_trees: bool, tokens: Tensor, tree: Tree, advance: bool) -> None:
    if not takes_trees:
        raise InputError("The kernel takes one row for each sequence. Those for speculation or beams take trees.")
    if advance:
        raise InputError("A step with a tree cannot advance: which of its rows are kept is the caller's choice.")
    for name, tensor, dtype in zip(Tree._fields, tree, (torch.int64, torch.int32), strict=True):
        if (tensor.dtype, tensor.device, tensor.shape) != (
            dtype,
            tokens.device,
            tokens.shape,
        ) or not tensor.is_contiguous():
            raise InputError(f"{name} must be contiguous {dtype} on {tokens.device}, with one value for each row.")


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (shape, dtype, device):
        raise InputError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; "
            f"the kernel needs {dtype} {list(shape)} on {device}."
        )
    if tensor.data_ptr() % COPY_ALIGNMENT:
        raise InputError(f"{name} does not start on a {COPY_ALIGNMENT}-byte boundary.")
    return tensor
