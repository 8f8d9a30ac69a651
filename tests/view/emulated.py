"""`adamk trace` with the kernel emulator in the GPU's place."""

from types import SimpleNamespace

import torch

from adamk.view import recording
from tests.emulator import EmulatedKernel, compile_for_host


def emulate(monkeypatch, artifact):
    """Has `record` run the source that the artifact holds."""
    names = (name for name in artifact.folder.blobs if name.startswith("source/"))
    files = {name.removeprefix("source/"): artifact.read(name).decode() for name in names}

    def kernel(info, cubin, *tensors):
        library = compile_for_host(SimpleNamespace(source=files[f"batch{info.batch}.cu"], headers=files))
        return EmulatedKernel(info, library, *tensors)

    monkeypatch.setattr(recording, "_gpu", lambda name: torch.device("cpu"))
    monkeypatch.setattr(recording, "describe", lambda device: SimpleNamespace(product="the emulator"))
    monkeypatch.setattr(recording, "Megakernel", kernel)
    monkeypatch.setattr(recording, "SAMPLES", 3)
    monkeypatch.setattr(recording, "WARM_STEPS", 1)
