"""Writes this release's samples, which every later release must open: `python -m tests.releases.write`.

The tuning record's times come from a simulated card. A folder that has been released is never written again.
Its programs/ are written by a developer, and this script leaves them alone.
"""

import gzip
import json
import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

import adamk
from tests.checkpoint.samples import write_tokenizer
from tests.fine_tunes.samples import lora_tensors, write_adapter
from tests.http.harness import TEMPLATE
from tests.models import FAMILIES, save_tiny
from tests.releases.samples import (
    EXPORT,
    FEATURED,
    FILE,
    FORCED,
    LOCK,
    PROMPT,
    RECORD,
    SHARDED,
    device_layouts,
    run,
    tensor_digests,
    tune,
)

_CONFIG = FAMILIES["llama3"] | {"intermediate_size": 128, "vocab_size": 272}
_MIXTURE = _CONFIG | {
    "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4, "num_experts_per_tok": 2,
    "rope_scaling": None,
}  # fmt: skip
_ON_TWO_CARDS = ("gpu=l20", "gpu.count=2", "batch.max_context=64")
# The pins leave the record's schedules far from the limits of shared memory, which move as kernels change.
_DEPLOYMENT = f"""\
name: sample
version: 1.10
model:
  source: ./model
  quantization_rules: [{{modules: [down_proj], quantization: w4a16}}]
gpu: h100
batch: {{sizes: [2], max_context: 64}}
slo: {{tpot_ms: 25}}
search: {{record: {RECORD}, pin: {{page_bytes: 8192, pages: 4}}}}
bundle_weights: true
"""
_FEATURED = """\
name: featured
model: {source: ./model, adapter: ./adapter, packing: lossless, cache_quantization: fp8}
gpu: h100
batch: {sizes: [2], max_context: 128, cache_tokens: 1024}
speculation: {draft: ./draft, tokens: 3}
beam: {width: 4}
catalogues: {products: products.csv}
slo: {tpot_ms: 25, prompt_tokens: 16, output_tokens: 8, requests_per_s: 10, trace: trace.csv}
bundle_weights: true
"""
_PRODUCTS = "id,text\nsku-1, hat\nsku-2, hats\nsku-3, boots\nsku-4, cap\n"
_TRACE = "time,prompt_tokens,output_tokens\n0,16,8\n0.3,40,4\n0.4,9,6\n"


def write_featured():
    """Gives the files, and the results to expect."""
    write_tokenizer(save_tiny(Path("draft"), _CONFIG | {"num_hidden_layers": 1}), "bytes", chat_template=TEMPLATE)
    shapes = {name: it.shape for name, it in load_file("model/model.safetensors").items() if "o_proj" in name}
    write_adapter(Path("adapter"), lora_tensors(shapes))
    files = {"featured.yaml": _FEATURED, "products.csv": _PRODUCTS, "trace.csv": _TRACE}
    for name, text in files.items():
        Path(name).write_text(text)
    built = run("deploy", "-f", "featured.yaml")
    run("export", built["path"], "--out", FEATURED)
    engine = adamk.load(built["path"], device="cpu")
    scores = {item.text: round(item.score, 4) for item in engine.beam_search(PROMPT, 4, choices="products")}
    return [*files, "featured.lock"], {"digest": built["digest"], "logits": _logits(engine), "scores": scores}


def _logits(engine):
    return [round(value, 4) for value in engine.teacher_force(PROMPT, FORCED)[-1].tolist()]


def write_samples(folder):
    """In the working folder, which is empty."""
    write_tokenizer(save_tiny(Path("model"), _CONFIG), "bytes", chat_template=TEMPLATE)
    Path(FILE).write_text(_DEPLOYMENT)
    tune("-f", FILE, "--out", RECORD)
    built = run("deploy", "-f", FILE)
    run("export", built["path"], "--out", EXPORT)
    run("export", run("deploy", f"model.architecture={json.dumps(_MIXTURE)}", *_ON_TWO_CARDS)["path"], "--out", SHARDED)
    engine = adamk.load(built["path"], device="cpu")
    files, featured = write_featured()
    expected = {
        "digest": built["digest"],
        "tensors": tensor_digests(engine),
        "layouts": device_layouts(),
        "logits": _logits(engine),
        "featured": featured,
    }
    folder.mkdir(exist_ok=True)
    for name in (FILE, LOCK, RECORD, *files):
        shutil.copy(name, folder)
    for name in (EXPORT, SHARDED, FEATURED):
        (folder / f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes(), mtime=0))
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(adamk.__version__)
    if (written := target / "expected.json").exists():
        sys.exit(f"{written} exists. Raise the version; or delete that file, if this version was never released.")
    with TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["ADAMK_CACHE"] = os.path.join(scratch, "cache")
        write_samples(target)
