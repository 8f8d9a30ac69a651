"""Tries every language model in transformers, and writes the table: python scripts/try_models.py > docs/model-table.md

Give model types as arguments to print only their rows. It takes ten to twenty minutes on one core.
"""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto import modeling_auto

import adamk
from adamk.artifact.artifact import Artifact
from adamk.capture import obstacles_to
from adamk.checkpoint.config import canonical_config
from adamk.errors import AdamkError
from adamk.measure.reference import distance
from adamk.runtime.eager.interpreter import Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.sources import find_weights
from adamk.runtime.weights.streaming import stream_weights
from adamk.scheduling.rows import Row
from adamk.verify.logits import MAX_RATIO, check_logits

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **getattr(modeling_auto, "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES", {}),
}
SIZES = {
    "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 6, "vocab_size": 256,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
TOKENS, FLOAT32_NOISE = 24, 1e-4
RUNS, CANNOT_COMPILE = "Runs", "The model cannot be compiled: "
PAGE = """# The models in transformers

This page says what adamk does with each language model in transformers {version}. `scripts/try_models.py` writes it.
[Models](models.md) has the limits, and `adamk plan model.source=CHECKPOINT gpu=l20` answers for a real checkpoint.

*{runs}* means that a tiny model of that type passed three steps. It had the type's default settings, small sizes and
random weights, and transformers saved it as a checkpoint.

1. `adamk deploy` compiled its kernel for an L20.
2. Its weights loaded, and on a CPU in float32 its logits were within {noise:g} of transformers', by relative distance.
3. It passed the check of logits in `adamk verify --device cpu`.

Cohere's wrappers leave out their text model's `logit_scale`, which adamk applies, so the script applies it for them.
Gemma 4 is tried without an embedding for each layer, which only its smallest models have.

No GPU took part. A published model may have other settings or sizes, and be refused for those. *No op* names the
modules that do something which adamk has no op for, and *not tried* means that the script could not make a tiny model.
"""


def tiny_config(kind: str) -> Any:
    """A wrapper's towers keep their sizes, since they never leave the meta device."""
    default: Any = transformers.CONFIG_MAPPING[kind]()
    text = default.get_text_config()
    sizes: dict[str, Any] = {key: size for key, size in SIZES.items() if key in vars(text)}
    if text.model_type == "gemma4_text":
        sizes["hidden_size_per_layer_input"] = 0
    if "kv_lora_rank" in vars(text):  # Latent attention: each head has keys, and head_dim is the turned part.
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    if text.model_type == "mamba2":  # Its heads together are `expand` times as wide as the model.
        sizes["num_heads"] = text.expand * SIZES["hidden_size"] // SIZES["head_dim"]
    rope = getattr(text, "rope_parameters", None) or {}
    if text is default:
        return type(default)(**sizes)
    if "mrope_section" in rope or re.search("_vl|glm4v|_ocr|omni", text.model_type):  # It divides a head among axes.
        pairs = int(SIZES["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        sizes["rope_parameters"] = rope | {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    has_own_width = hasattr(getattr(default, "vision_config", None), "out_hidden_size")
    tower = {"vision_config": {"out_hidden_size": SIZES["hidden_size"]}} if has_own_width else {}
    return type(default)(text_config={"model_type": text.model_type, **sizes}, **tower)


def tiny_model(kind: str, config: Any) -> Any:
    """Every weight of the text model is seeded, and large enough to matter."""
    is_wrapper = config.get_text_config() is not config
    with torch.device("meta"):
        name = WRAPPERS[kind] if is_wrapper and kind in WRAPPERS else CAUSAL[kind]
        model = getattr(transformers, name)._from_config(config, attn_implementation="eager", dtype=torch.float32)
    parts = [model.get_decoder(), model.get_output_embeddings()] if is_wrapper else [model]
    if sum(weight.numel() for part in parts for weight in part.parameters()) > 1e8:
        raise ValueError("it is not tiny")
    torch.manual_seed(0)
    for part in parts:
        part.to_empty(device="cpu").apply(model._init_weights if part is parts[-1] else part._init_weights)
        for weight in part.parameters():
            noise = torch.randn(weight.shape)
            weight.data = noise * weight.shape[-1] ** -0.5 if weight.ndim > 1 else weight.data + 0.3 * noise
    model.tie_weights()
    return model.eval()


def refusal(config: Any) -> str:
    try:
        obstacles = obstacles_to(canonical_config(json.loads(config.to_json_string(use_diff=False)), "config.json"))
    except AdamkError as error:
        obstacles = [str(error).removeprefix("config.json: ")]
    return " ".join(map(sentence, obstacles))


def sentence(obstacle: str) -> str:
    if obstacle.startswith("no op matches"):
        modules = dict.fromkeys(re.findall(r"(?m)^  (?:\S+ \()?(\w+)", obstacle))
        return f"No op: {', '.join(f'`{it}`' for it in modules)}."
    text = re.split(r" \(\w*Error|\. [A-Z]|\n", obstacle)[0].rstrip(".").replace("|", "/")
    return f"Refused: {text}."


def float32_logits(artifact: Artifact, folder: Path, tokens: list[int]) -> torch.Tensor:
    graph, found = artifact.graph, find_weights(artifact, folder)
    weights = stream_weights(found.folder, found.tensors, graph, torch.device("cpu"), torch.float32)
    interpreter = Interpreter(graph, weights, PagedCache(graph, 1, TOKENS, "cpu", torch.float32))
    return torch.cat([interpreter.forward([Row([token], position, [0])]) for position, token in enumerate(tokens)])


def outcome(kind: str) -> str:
    config = None
    with suppress(Exception):  # Model code raises anything at sizes that it does not expect.
        config = tiny_config(kind)
    # The small sizes themselves may be at fault, where a model has further ones that must agree with them.
    if config is None or re.search("cannot build|cannot be traced", refused := refusal(config)):
        with suppress(Exception):
            if (refused := refusal(transformers.CONFIG_MAPPING[kind]())) and "cannot build" not in refused:
                return refused
        return "Not tried."
    if refused:
        return refused
    tokens = [3 + 29 * place % 200 for place in range(TOKENS)]
    with TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")
        try:
            model = tiny_model(kind, config)
            model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if not v.is_meta})
            with patch.object(type(model.base_model), "device", torch.device("cpu")):  # It would be the tower's.
                wanted = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        except Exception:
            return "Not tried."
        if config.get_text_config() is not config:
            wanted *= getattr(config.get_text_config(), "logit_scale", None) or 1
        try:
            built = adamk.build(f"model.source={folder}", "gpu=l20", f"batch.max_context={TOKENS}", out=temporary)
            apart = distance(float32_logits(built.artifact, folder, tokens), wanted)
            check = check_logits(adamk.load(built, folder, "cpu"))
        except AdamkError as error:
            return sentence(str(error).replace(str(folder), "the checkpoint").removeprefix(CANNOT_COMPILE))
    if not (apart < FLOAT32_NOISE and check.distance <= MAX_RATIO * check.transformers_distance):
        return f"**Differs** from transformers by {apart:.1g} in float32."
    return f"{RUNS}."


def row(kind: str) -> str:
    with torch.no_grad():
        return f"| `{kind}` | {outcome(kind)} |"


def page() -> Iterator[str]:
    yield PAGE.format(version=transformers.__version__, runs=RUNS, noise=FLOAT32_NOISE)
    sections = {"Causal language models": set(CAUSAL), "Text models inside others": WRAPPERS.keys() - CAUSAL.keys()}
    for title, kinds in sections.items():
        rows = [row(kind) for kind in sorted(kinds)]
        running = sum(it.endswith(f"{RUNS}. |") for it in rows)
        yield f"## {title}\n\nOf these {len(rows)} types, {running} run.\n"
        yield "\n".join(["| `model_type` | Outcome |", "|---|---|", *rows, ""])


if __name__ == "__main__":
    logging.disable()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    for line in map(row, sys.argv[1:]) if sys.argv[1:] else ["\n".join(page()).rstrip()]:
        print(line, flush=True)
