"""docs/configuration.md and docs/presets.md against the code."""

import re
import shlex
from pathlib import Path

from adamk.config import gpu_presets, load_deployment, model_presets
from adamk.config.cards import SMEM_BYTES
from adamk.config.schema import SECTIONS

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("configuration.md", "presets.md"))


def test_the_examples_load():
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    prod = load_deployment(file=Path("prod.yaml"))
    assert (prod.name, prod.version, prod.gpu.name) == ("ranker", "1.11", "h100")
    assert (prod.slo.tpot_ms, prod.slo.ttft_ms) == (8, 200)
    assert load_deployment(["gpu=a40"], Path("prod.yaml")).gpu.sms == 84

    cards = []
    for words in map(shlex.split, re.findall(r"^adamk deploy (.*)", PAGE, re.MULTILINE)):
        deployment = load_deployment(words[2:], Path(words[1])) if words[0] == "-f" else load_deployment(words)
        cards.append(deployment.gpu.name)
    assert cards == ["l20", "h100", "h100"]


def test_every_key_and_preset_is_listed():
    for section, schema in SECTIONS.items():
        for name in schema.model_fields:
            assert (f"`{name}`" if section == "gpu" else f"`{section}.{name}") in PAGE
    for name in model_presets():
        assert f"| `{name}` | {load_deployment([f'model={name}', 'gpu=l20']).model.source} |" in PAGE
    for gpu in gpu_presets().values():
        figures = f"{gpu.sms} | {gpu.smem_bytes >> 10} | {gpu.memory_bytes >> 20:,} | {gpu.bandwidth_gb_s:,.0f}"
        assert re.search(f"`{gpu.name}` .* {re.escape(f'{gpu.compute_capability} | {figures}')} ", PAGE)
    assert ", ".join(list(SMEM_BYTES)[:-1]) in PAGE
