"""The artifacts of test_models.py. They are built side by side, because compiling is most of that file's time."""

import json
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import save_file

import adamk
from adamk.errors import UnavailableError
from tests.gpu.cut_smollm2 import HUB_ID, cut
from tests.models import (
    FAMILIES,
    GEMMA_MOE,
    GLM_FLASH,
    GLM_MOE,
    GPT_OSS,
    HYBRIDS,
    MIXTURES,
    OTHER_FAMILIES,
    VARIATIONS,
    save_tiny,
)
from tests.quantised import write_awq, write_gptq

_CONFIGS = FAMILIES | OTHER_FAMILIES | VARIATIONS | MIXTURES | HYBRIDS | {"gpt-oss": GPT_OSS, "glm4-moe": GLM_MOE}
_CONFIGS |= {"gemma4-moe": GEMMA_MOE, "glm4-latent": GLM_FLASH}
VALUES = "values.safetensors"
_INSTEAD = "ADAMK_TEST_SMOLLM2 can name a folder from cut_smollm2.py instead."
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Recipe:
    overrides: tuple = ()
    family: str | None = None
    """A tiny checkpoint to write and build from."""
    dtype: str = "bf16"
    weights: str | None = "random"
    cut: bool = False
    """Builds from SmolLM2's first layers."""
    convert: Callable | None = None
    """Writes a quantised checkpoint from those first. The values that it stands for go beside it, as VALUES."""


@dataclass(frozen=True)
class Built:
    path: str
    weights: str | None


def _smollm2():
    folder = os.environ.get("ADAMK_TEST_SMOLLM2")
    source = os.path.abspath(folder) if folder else HUB_ID
    return Recipe((f"model.source={source}",), weights=source if folder else None)


_L20_PATH = ("gpu.code_path=cp.async", "gpu.smem_bytes=101376")
FULL_SIZE = {
    **{name: Recipe((f"+model={name}",)) for name in ("llama7b", "llama3.2-1b", "qwen2.5-1.5b", "qwen3-0.6b")},
    "qwen3.5-9b-4-layers": Recipe(("+model=qwen3.5-9b", "model.architecture.num_hidden_layers=4")),
    "llama7b-cp.async": Recipe(("+model=llama7b", *_L20_PATH)),
}
TINY = {f"{family}-{dtype}": Recipe(family=family, dtype=dtype) for family in FAMILIES for dtype in DTYPES}
TINY |= {f"{family}-bf16": Recipe(family=family) for family in (*OTHER_FAMILIES, *VARIATIONS, "gpt-oss", "glm4-moe")}
TINY |= {f"{family}-bf16": Recipe(family=family) for family in HYBRIDS}
TINY |= {f"{family}-{dtype}": Recipe(family=family, dtype=dtype) for family in MIXTURES for dtype in DTYPES}
TINY |= {f"{family}-bf16": Recipe(family=family) for family in ("gemma4-moe", "glm4-latent")}
_SHORT = "batch.max_context=512"
_W4A16 = ("model.quantization=w4a16", _SHORT)
PACKED = {
    "packed-qwen3-1.7b": Recipe(("+model=qwen3-1.7b", *_W4A16)),
    "packed-qwen3-1.7b-cp.async": Recipe(("+model=qwen3-1.7b", *_W4A16, *_L20_PATH)),
    "packed-smollm2-w4a16-8-bit-head": Recipe((*_W4A16, "model.head_quantization=w8a16"), cut=True),
    "packed-smollm2-w8a16": Recipe(("model.quantization=w8a16", _SHORT), cut=True),
    "packed-smollm2-fp8": Recipe(("model.quantization=fp8", _SHORT), cut=True),
    "packed-smollm2-w8a16-fp8-cache": Recipe(
        ("model.quantization=w8a16", "model.cache_quantization=fp8", _SHORT), cut=True
    ),
    "packed-smollm2-gptq": Recipe((_SHORT,), cut=True, convert=partial(write_gptq, ordered=True)),
    "packed-smollm2-awq": Recipe((_SHORT,), cut=True, convert=partial(write_awq, group=64)),
}
_FOUR_LAYERS = "model.architecture.num_hidden_layers=4"
LONG = {
    f"{name}-4-layers": Recipe((f"+model={name}", _FOUR_LAYERS, "batch.sizes=[1,4]", f"batch.max_context={context}"))
    for name, context in (("phi4-mini", 4352), ("devstral-24b", 8448), ("ministral3-8b", 16640))
}
"""Each is a little longer than the length at which its positions are scaled anew."""
EXPERTS = {
    "qwen3-30b-a3b-4-layers": Recipe(("+model=qwen3-30b-a3b", _FOUR_LAYERS, _SHORT)),
    "gpt-oss-20b-4-layers": Recipe(("+model=gpt-oss-20b", _FOUR_LAYERS, _SHORT)),
    "qwen3.5-35b-a3b-4-layers": Recipe(("+model=qwen3.5-35b-a3b", _FOUR_LAYERS, _SHORT)),
    "nemotron3-nano-4-layers": Recipe(
        ("+model=nemotron3-nano", _FOUR_LAYERS, "model.architecture.hybrid_override_pattern='MEM*'", _SHORT)
    ),
    "gemma4-26b-a4b-4-layers": Recipe(("+model=gemma4-26b-a4b", _FOUR_LAYERS, _SHORT)),
    "glm4.7-flash-4-layers": Recipe(("+model=glm4.7-flash", _FOUR_LAYERS, _SHORT)),
    "mixtral-4-layers": Recipe(("+model=mixtral", _FOUR_LAYERS, _SHORT)),
    "packed-qwen3-30b-a3b-4-layers": Recipe(("+model=qwen3-30b-a3b", _FOUR_LAYERS, *_W4A16)),
}
_TIMED = "slo.ttft_ms=60s"
"""`verify` then times prefill. How quick that is depends on the card's other work, and is for a benchmark."""
RECIPES = {
    **EXPERTS,
    **LONG,
    "qwen3-moe-batches": Recipe(("batch.sizes=[2,8]", _TIMED, "slo.prompt_tokens=100"), "qwen3-moe"),
    "packed-qwen2.5-1.5b-batch16": Recipe(("+model=qwen2.5-1.5b", *_W4A16, "batch=16", _TIMED)),
    **PACKED,
    **FULL_SIZE,
    "real-smollm2": _smollm2(),
    **TINY,
    "for-an-l20": Recipe(("+gpu=l20",), "llama2"),
    "hopeless-slo": Recipe(("slo.tpot_ms=0.001",), "qwen3"),
}
CHAINED = ("qwen3-0.6b", "gpt-oss-20b-4-layers", "gemma4-moe-bf16", "glm4-latent-bf16")
"""Only these take the time to build a chain kernel."""
RECIPES = {
    name: replace(it, overrides=(*it.overrides, f"batch.chains={'always' if name in CHAINED else 'never'}"))
    for name, it in RECIPES.items()
}


def build_all(names, gpu, folder):
    """Results by name. Of several pytest processes that share `folder`, the first builds for all."""
    folder.mkdir(exist_ok=True)
    index = folder / "index.json"
    with FileLock(folder / "lock"):
        if not index.exists():
            names = [name for name in RECIPES if name in names]  # the slowest first
            with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
                jobs = {name: pool.submit(_build, RECIPES[name], gpu, folder / name) for name in names}
            index.write_text(json.dumps({name: job.result() for name, job in jobs.items()}))
        return json.loads(index.read_text())


def unpack(result):
    """A build that went wrong fails or skips only the tests that need it."""
    if "unavailable" in result:
        pytest.skip(result["unavailable"])
    if "traceback" in result:
        pytest.fail(result["traceback"], pytrace=False)
    return Built(**result)


def _build(recipe, gpu, folder: Path):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    overrides, weights = recipe.overrides, recipe.weights
    if not any(word.startswith("+gpu=") for word in overrides):
        overrides = tuple({word.partition("=")[0]: word for word in (*gpu, *overrides)}.values())
    try:
        if recipe.family:
            config = _CONFIGS[recipe.family]
            weights = str(save_tiny(folder / "checkpoint", config, dtype=DTYPES[recipe.dtype]))
            overrides += (f"model.source={weights}", f"model.dtype={recipe.dtype}")
        if recipe.cut:
            try:
                weights = os.path.abspath(os.environ.get("ADAMK_TEST_SMOLLM2") or cut(folder / "cut"))
            except OSError as error:
                return {"unavailable": f"SmolLM2 cannot be downloaded ({type(error).__name__}). {_INSTEAD}"}
            if recipe.convert:
                save_file(recipe.convert(weights, folder / "checkpoint"), folder / VALUES)
                weights = str(folder / "checkpoint")
            overrides += (f"model.source={weights}",)
        return asdict(Built(str(adamk.build(*overrides, out=folder, allow_miss=True).path), weights))
    except Exception as error:
        if isinstance(error, UnavailableError) and f"model.source={HUB_ID}" in overrides:
            return {"unavailable": f"{error} {_INSTEAD}"}
        return {"traceback": traceback.format_exc()}
