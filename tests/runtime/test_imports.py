"""What import-linter cannot see: it takes `cuda` and `transformers` each as a whole."""

import os
import subprocess
import sys
from pathlib import Path

from tests.checkpoint.samples import read, write_checkpoint, write_tokenizer
from tests.runtime.samples import write_artifact

SERVE = """
import importlib, pkgutil, sys
import adamk.runtime
from adamk.cli.main import main

for module in pkgutil.walk_packages(adamk.runtime.__path__, "adamk.runtime."):
    importlib.import_module(module.name)
assert main(["run", sys.argv[1], "--prompt", "hello", "--max-tokens", "2", "--device", "cpu"]) == 0
print(*sys.modules)
"""


def test_serving_loads_no_compiler_and_no_model_class(tmp_path):
    artifact = write_artifact(tmp_path, read(write_tokenizer(write_checkpoint(tmp_path / "checkpoint"))))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", SERVE, artifact.path], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    modules = done.stdout.splitlines()[-1].decode().split()
    assert {"adamk.runtime.device.cuda", "tokenizers"} <= set(modules)
    compilers = ("hydra", "omegaconf", "xdsl", "cuda.bindings.nvrtc", "adamk.passes")
    assert [name for name in modules if name.startswith(compilers)] == []
    models = [name for name in modules if name.startswith("transformers.models.") and ".modeling_" in name]
    assert set(models) <= {"transformers.models.auto.modeling_auto"}  # A table of names.
