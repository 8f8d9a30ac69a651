"""Has GPTQModel calibrate, write and read back a tiny random model. It made the folders beside this file.

GPTQModel pins numpy, so it needs an environment of its own. From the repository's root:

    pip install gptqmodel==7.6.0 && GPTQMODEL_CPU_WORKERS=2 python -m tests.runtime.gptqmodel.make
"""

import hashlib
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests.checkpoint.samples import write_tokenizer
from tests.models import FAMILIES, save_tiny

HERE = Path(__file__).parent
CONFIG = FAMILIES["llama2"] | {"intermediate_size": 128, "vocab_size": 288}
DYNAMIC = {r".*\.1\..*down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.0\..*v_proj": {}}
SETTINGS = {
    "v1-ordered": {"desc_act": True, "dynamic": DYNAMIC, "lm_head": True},
    "v1-asymmetric": {"sym": False, "desc_act": True, "static_groups": True},
    "v2-asymmetric": {"format": "gptq_v2", "sym": False, "desc_act": True},
    "awq": {"method": "awq", "format": "gemm", "sym": False},
}


def digest(values):
    """Of a matrix in float16, which GPTQModel computes in. Adding 0 drops the sign of a zero."""
    return hashlib.sha256((values.half() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]


def make(source, scratch, target, settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(
        str(source), QuantizeConfig(bits=4, group_size=32, device="cpu", offload_to_disk=False, **settings)
    )
    tokens = torch.randint(3, 250, (8, 64), generator=torch.Generator().manual_seed(0))
    backend = BACKEND.AWQ_TORCH if "method" in settings else BACKEND.GPTQ_TORCH
    model.quantize([{"input_ids": row, "attention_mask": [1] * 64} for row in tokens.tolist()], backend=backend)
    model.save(str(scratch))

    modules = GPTQModel.load(str(scratch), device="cpu", backend=backend, dtype=torch.float16).model.named_modules()
    with torch.inference_mode():
        matrices = {name: it(torch.eye(it.in_features).half()).T for name, it in modules if hasattr(it, "qweight")}
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for name in ("config.json", "quantize_config.json", "model.safetensors"):
        shutil.copyfile(scratch / name, target / name)
    digests = {f"{name}.weight": digest(values) for name, values in matrices.items()}
    (target / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        source = Path(folder, "source")
        save_tiny(source, CONFIG)
        write_tokenizer(source, pad_token="<unk>")
        for name, settings in SETTINGS.items():
            make(source, Path(folder, name), HERE / name, settings)
