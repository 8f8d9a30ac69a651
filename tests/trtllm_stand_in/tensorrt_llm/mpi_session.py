"""A worker process: a new interpreter, which gets its calls by pickle (llmapi/mpi_session.py, 00a1352a)."""

import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

# MPI spawns with the environment that it saw when the engine was imported (executor/worker.py, a67b04ab).
_AT_IMPORT = dict(os.environ)
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from tensorrt_llm.mpi_session import serve; serve(int(sys.argv[1]))"


class MpiPoolSession:
    def __init__(self):
        """The worker also gets the module path, and the engine's own variables as they are now."""
        own = {name: text for name, text in os.environ.items() if name.startswith(("TLLM", "TRTLLM"))}
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path]
            self._process = subprocess.Popen(command, env=_AT_IMPORT | own, pass_fds=[theirs.fileno()])

    def submit_sync(self, function, *arguments):
        self._pipe.send((function, arguments))
        result, error = self._pipe.recv()
        if error:
            raise RuntimeError(f"Executor worker returned error:\n{error}")
        return result

    def shutdown(self):
        self._pipe.close()
        self._process.wait()


def serve(descriptor):
    pipe = Connection(descriptor)
    while True:
        try:
            function, arguments = pipe.recv()
            pipe.send((function(*arguments), None))
        except EOFError:
            return
        except Exception:
            pipe.send((None, traceback.format_exc()))
