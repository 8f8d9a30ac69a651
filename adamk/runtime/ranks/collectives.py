"""The ranks' collectives: over NCCL between GPUs, and over gloo between CPUs.

Each set of ranks has its own store and process group, on loopback, which leaves torch.distributed to the caller.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from adamk.errors import CheckError, UnavailableError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store, TCPStore

LOOPBACK = "127.0.0.1"
NCCL_SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
"""Unless the environment has its own. At 2, a collective that fails is aborted, and the process is not."""
_TIMEOUT = timedelta(minutes=5)


class LinkError(CheckError):
    """A collective has failed, which is most often the effect of another rank's failure."""


def require_backend(device: torch.device) -> None:
    name = "nccl" if device.type == "cuda" else "gloo"
    if not (distributed.is_available() and distributed.is_backend_available(name)):
        raise UnavailableError(f"torch {torch.__version__} was built without {name}, which several ranks need.")


def host_store() -> TCPStore:
    """Left to itself, a store would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return _store(port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def join_store(port: int) -> TCPStore:
    return _store(port)


class Collectives:
    """All ranks must make the same calls in the same order. On a GPU, a call only queues its work."""

    def __init__(self, store: Store, rank: int, ranks: int, device: torch.device) -> None:
        self._ranks = ranks
        with _explaining():
            self._group = _nccl(store, rank, ranks, device) if device.type == "cuda" else _gloo(store, rank, ranks)

    @property
    def by_kind(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """What computes the graph's ops."""
        return {"all_reduce": self.all_reduce, "all_gather": self.all_gather}

    def all_reduce(self, x: Tensor) -> Tensor:
        """Each rank adds up a share of the numbers, in float32 and in the order of the ranks, and hands it round.

        That moves as many bytes as a ring would. A ring would round at every hop, in an order of NCCL's choosing.
        """
        terms = x.new_empty((self._ranks, x.numel() // self._ranks))
        with _explaining():
            self._group.alltoall_base(terms, x.contiguous().view_as(terms), [], []).wait()
        total = terms[0].float()
        for term in terms[1:]:
            total += term
        return self._gathered(total.to(x.dtype)).view(x.shape)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._gathered(x).transpose(0, 1).flatten(1)

    def broadcast(self, tensor: Tensor) -> None:
        """Gives every rank the first one's integers. The others must pass zeros.

        It is a sum, so that the first rank waits here for a late one, and not in the kernel, which would give up.
        """
        with _explaining():
            self._group.allreduce([tensor]).wait()

    def abort(self) -> None:
        """Ends the work that waits on the device for other ranks. Any thread may call it."""
        self._group.abort()

    def _gathered(self, x: Tensor) -> Tensor:
        parts = x.new_empty((self._ranks, *x.shape))
        with _explaining():
            self._group.allgather([list(parts)], [x.contiguous()]).wait()
        return parts


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LinkError(f"The ranks cannot reach each other: {str(error).strip()}") from error


def _store(port: int, **options: Any) -> TCPStore:
    with _explaining():
        store: TCPStore = distributed.TCPStore(LOOPBACK, port, timeout=_TIMEOUT, **options)  # type: ignore[attr-defined]
    return store


def _gloo(store: Store, rank: int, ranks: int) -> Any:
    backend: Any = distributed.ProcessGroupGloo
    options = backend._Options()  # The only way to choose the interface without the environment.
    options._devices, options._timeout = [backend.create_device(hostname=LOOPBACK)], _TIMEOUT
    return backend(store, rank, ranks, options)


def _nccl(store: Store, rank: int, ranks: int, device: torch.device) -> Any:
    added = {name: value for name, value in NCCL_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        with torch.cuda.device(device):
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            group = distributed.ProcessGroupNCCL(store, rank, ranks, options)
            group.eager_connect_single_device(device)
    finally:
        for name in added:
            del os.environ[name]
    return group
