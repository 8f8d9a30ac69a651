"""The process of a rank after the first. It does what the leader sends, and lives as long as their connection."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch

from adamk.errors import AdamkError, CheckError
from adamk.runtime.ranks.collectives import LinkError
from adamk.runtime.ranks.processes import CAUSE_S, Failure
from adamk.runtime.ranks.rank import Rank


def main(descriptor: int) -> None:
    # A supervisor may signal every process at once, and the leader needs its ranks while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    leader = Connection(descriptor)
    inbox: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(leader, inbox), daemon=True).start()
    try:
        _follow(leader, inbox)
    except Exception as error:
        if isinstance(error, LinkError):
            time.sleep(CAUSE_S)
        with suppress(OSError):
            leader.send_bytes(pickle.dumps(_failure(error)))
    os._exit(1)  # An orderly exit could wait for ever on a collective.


def _listen(leader: Connection, inbox: SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that a rank which waits for the others still notices the leader's end."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(leader.recv_bytes())
    os._exit(0)


def _follow(leader: Connection, inbox: SimpleQueue[bytes]) -> None:
    artifact, number, device, threads = pickle.loads(inbox.get())
    torch.set_num_threads(threads)  # The leader's, as all ranks must round a router's scores alike.
    rank = Rank(artifact, number, device)
    if rank.device.type == "cuda":
        torch.cuda.set_device(rank.device)
    gc.freeze()  # A full collection over the objects of torch would keep every card waiting.
    leader.send_bytes(pickle.dumps(None))
    while True:
        method, arguments, answered = pickle.loads(inbox.get())
        result = getattr(rank, method)(*arguments)
        if answered:
            leader.send_bytes(pickle.dumps(result))


def _failure(error: Exception) -> Failure:
    if isinstance(error, AdamkError):
        return Failure(next(kind for kind in type(error).__mro__ if AdamkError in (kind, kind.__base__)), str(error))
    if "CUDA error" in str(error):
        return Failure(CheckError, str(error).splitlines()[0])
    return Failure(RuntimeError, "".join(traceback.format_exception(error)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
