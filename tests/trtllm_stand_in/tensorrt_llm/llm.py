"""`LLM`: starts a worker, and hands it requests."""

import os
from dataclasses import dataclass

from tensorrt_llm import worker
from tensorrt_llm._torch.models.modeling_utils import export_external_model_modules
from tensorrt_llm.llm_args import LlmArgs
from tensorrt_llm.mpi_session import MpiPoolSession


@dataclass
class SamplingParams:
    max_tokens: int = 32
    temperature: float = 0
    detokenize: bool = True
    end_id: int | None = None
    ignore_eos: bool = False
    """The stand-in never stops early."""


class LLM:
    """The engine has no `device`, `weights`, `manager` or `model_class`.

    `weights` are a checkpoint's tensors by name, for a folder that holds only config.json. `manager` is a class from
    kv_cache.py, or a subclass. Both need a worker in this process. `_mpi_session` has one that is already running.
    """

    def __init__(self, model, device=None, weights=None, manager=None, _mpi_session=None, **options):
        args = LlmArgs(**options)
        os.environ.update(args.env_overrides)
        self._session, self._own_session = _mpi_session, _mpi_session is None
        if self._own_session and os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1":
            self._worker = worker.Worker(model, args, device, weights, manager)
            self.model, self.engine = self._worker.model, self._worker.engine
            self.replace_cache, self.model_class = self._worker.replace_cache, worker.name_of(type(self.model))
            return
        assert weights is None and manager is None
        self._session = _mpi_session or MpiPoolSession()
        # Only the names of modules go to the worker (executor/proxy.py, since NVIDIA/TensorRT-LLM#18284).
        self.model_class = self._session.submit_sync(worker.start, model, args, device, export_external_model_modules())

    def generate(self, inputs, sampling_params, use_tqdm=True):
        return self._call("generate", inputs, sampling_params)

    def shutdown(self):
        self._call("shutdown")
        if self._session and self._own_session:
            self._session.shutdown()

    def _call(self, method, *arguments):
        if self._session:
            return self._session.submit_sync(worker.call, method, *arguments)
        return getattr(self._worker, method)(*arguments)
