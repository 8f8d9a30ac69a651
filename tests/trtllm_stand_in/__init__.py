"""A stand-in for TensorRT-LLM, which cannot be installed where the tests run. It is not the engine.

It is written in plain PyTorch from the assumptions that docs/plugins.md lists, and shares no code with adamk. It can
show that the adapter is right if they hold, never that they hold. Comments cite files and commits of
NVIDIA/TensorRT-LLM.

    with stand_in() as trtllm:
        llm = trtllm.LLM(checkpoint, device="cuda", **install(artifact))
        logits = llm.engine.step({"a": [5, 6, 7], "b": [8, 9]})  # two prompts
        logits = llm.engine.step({"a": [3], "b": [4]})  # a decode step, by graph replay
"""

import importlib
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

FOLDER = Path(__file__).parent
"""On the module path, it gives `tensorrt_llm`."""


@contextmanager
def stand_in(spawn=False):
    """A fresh `tensorrt_llm`, which is gone afterwards with all that a plugin registered and set.

    With `spawn`, an `LLM` has its worker in another process, as is the engine's default. Otherwise the worker is in
    this one, where a test can reach `llm.model` and `llm.engine`.
    """
    environment = {"TLLM_WORKER_USE_SINGLE_PROCESS": str(int(not spawn))}
    with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]), mock.patch.dict(os.environ, environment):
        try:
            yield importlib.import_module("tensorrt_llm")
        finally:
            for name in list(sys.modules):
                if name.partition(".")[0] in ("tensorrt_llm", "adamk_trtllm"):
                    del sys.modules[name]
