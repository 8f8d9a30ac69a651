"""The transformers model of a config.json, on the meta device."""

import json
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import hub_kernels

from adamk.errors import listed

MAX_LAYERS = 1024
"""Far above any published model. A mistyped count would otherwise take hours and all of memory to build."""


class Unsupported(Exception):
    """Why the model cannot be captured. Each argument is an obstacle: a clause that follows "cannot be compiled:"."""

    def __str__(self) -> str:
        return listed(list(dict.fromkeys(self.args)))


@contextmanager
def noting(obstacles: list[str]) -> Iterator[None]:
    """Goes on after a refusal, so that one message can name all that is in the way."""
    try:
        yield
    except Unsupported as error:
        obstacles += error.args


@dataclass(frozen=True)
class Model:
    module: Any
    """A transformers model with a language-model head, in float32."""
    layers_path: str
    """The list of repeating layers, such as `model.layers`."""
    buffers: Mapping[str, Tensor]
    """The values of the buffers that the model works out itself, such as rope frequencies, by path."""

    @classmethod
    def of(cls, module: Any) -> "Model":
        return cls(module.eval(), _layers_path(module), _computed_buffers(module))

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.get_submodule(self.layers_path))

    def tensor_names(self) -> dict[int, str]:
        """By the id of each parameter and saved buffer. A tied head has the embedding's name, as in checkpoints."""
        saved = self.module.state_dict().keys()
        buffers = {id(buffer): name for name, buffer in self.module.named_buffers() if name in saved}
        return buffers | {id(parameter): name for name, parameter in self.module.named_parameters()}


@contextmanager
def blaming(action: str) -> Iterator[None]:
    """Model code raises every kind of exception on a config that it cannot take, and none is a bug in adamk."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        classes = [type(it) for it in owners if isinstance(it, nn.Module)]
        names = [it.__name__ for it in classes if it.__module__.startswith("transformers.models.")]
        where = f" in {names[-1]}" if names else ""
        cause = " ".join(str(error).partition("\n\n")[0].split())[:400]
        raise Unsupported(f"{action}{where} ({type(error).__name__}: {cause})") from error


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Some models fetch and run kernels of their own, if the `kernels` package is installed and they are listed."""
    with patch.dict(getattr(hub_kernels, "_HUB_KERNEL_MAPPING", {}), clear=True):
        yield


def as_trained(module: Any) -> Any:
    """Gives the model back, less two mistakes that transformers has in 5.5 and 5.17, and no longer in 5.27.

    Nemotron's `time_step_min` only bounds its first weights, and those versions hold every time step above it. They
    also norm plain Mamba-2's groups together, and not apart.
    """
    config = module.config
    for mixer in [part for part in module.modules() if hasattr(part, "time_step_limit")]:
        if config.model_type == "nemotron_h":
            mixer.time_step_limit = config.time_step_limit or (0.0, inf)
            mixer.time_step_min = mixer.time_step_limit[0]
        elif config.model_type == "mamba2" and not hasattr(mixer.norm, "group_size"):
            from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

            gain, eps = mixer.norm.weight, mixer.norm.variance_epsilon
            mixer.norm = Zamba2RMSNormGated(len(gain), len(gain) // mixer.n_groups, eps)  # type: ignore[no-untyped-call]
            mixer.norm.weight = gain
    return module


def with_usual_names(module: Any) -> Any:
    """Gives the model back, with its `backbone` listed as `model`. A checkpoint's tensors are renamed likewise."""
    if "backbone" in module._modules:
        module.__dict__["backbone"] = module.backbone
        module._modules = {"model" if name == "backbone" else name: it for name, it in module._modules.items()}
    return module


def build_model(parsed: Any) -> Model:
    layers = getattr(parsed.get_text_config(), "num_hidden_layers", None)
    if not isinstance(layers, int) or not 1 <= layers <= MAX_LAYERS:
        raise Unsupported(f"num_hidden_layers is {layers}, and must be from 1 to {MAX_LAYERS}")
    vocabulary, pad = (getattr(parsed.get_text_config(), key, None) for key in ("vocab_size", "pad_token_id"))
    if isinstance(vocabulary, int) and isinstance(pad, int) and not -vocabulary <= pad < vocabulary:
        raise Unsupported(f"pad_token_id is {pad}, and must be null or below vocab_size ({vocabulary})")
    if type(parsed) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported("transformers has no causal language model of this type")
    with blaming("transformers cannot build it from this config"):
        # Eager attention is each model's own statement of its maths: the fused backends drop what they cannot do,
        # such as soft caps. Naming the backends also overrides a config that asks for kernels from the hub.
        with torch.device("meta"), without_hub_kernels():
            module = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                parsed,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="batched_mm",
                trust_remote_code=False,
            )
        model = Model.of(with_usual_names(as_trained(module)))
    for part in module.modules():
        if type(part).__name__ == "GraniteMoeParallelExperts":
            raise Unsupported(f"transformers {transformers.__version__} cannot trace it; install 5.13 or later")
        # Not every version can trace a change of frequencies with the length, so the step is that of a short sequence.
        if getattr(part, "rope_type", None) in ("dynamic", "longrope"):
            part.rope_type = "default"
    return model


def require_causal(model: Model) -> None:
    if getattr(model.config, "use_bidirectional_attention", None) == "all":  # Not every version's mask shows it.
        raise Unsupported("use_bidirectional_attention is 'all', so a token sees later ones")
    own, names = type(model.module).__name__, model.module.config.architectures
    # Trainers and older checkpoints spell the start of the name in their own ways.
    if names and not any(name.endswith((own, "ForCausalLM", "ForConditionalGeneration")) for name in names):
        raise Unsupported(
            f"'architectures' names {names[0]}, which is not a causal language model: a classifier, a reward model "
            f'or an embedding model generates no text. If the weights are those of one, set it to ["{own}"]'
        )


def require_separate_layers(config: Any) -> None:
    """The trace would fail on these too, but without naming them."""
    meanings = {
        "hidden_size_per_layer_input": "each layer has an embedding of its own",
        "num_kv_shared_layers": "some layers read the keys and values of others",
    }
    sizes = {key: getattr(config, key, None) for key in meanings}
    if obstacles := [f"{key} is {size}, so {meanings[key]}" for key, size in sizes.items() if size]:
        raise Unsupported(*obstacles)


def parse_config(config: Mapping[str, Any]) -> Any:
    """As a transformers config, with the defaults of its class filled in."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            f"transformers {transformers.__version__} does not know this type, and code in a checkpoint is never run"
        )
    # Read as a file, as transformers reads a checkpoint: only that route picks the class by more than model_type.
    with TemporaryDirectory() as folder, blaming("transformers rejects this config"):
        Path(folder, "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "auto_map"}))
        parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        parsed.get_text_config()  # Raises for a config that holds several language models.
    return parsed


def _layers_path(module: Any) -> str:
    count = module.config.get_text_config().num_hidden_layers
    lists: dict[str, int] = {
        path: sum(parameter.numel() for parameter in it.parameters())
        for path, it in module.named_modules()
        if isinstance(it, nn.ModuleList) and len(it) == count
    }
    if not lists:
        raise Unsupported(f"it has no list of {count} repeating layers")
    return max(lists, key=lists.__getitem__)


def _computed_buffers(module: Any) -> dict[str, Tensor]:
    """Has the model fill in its unsaved buffers on the CPU, as it does when a checkpoint is loaded."""
    saved = module.state_dict().keys()
    values = {}
    for path, owner in module.named_modules():
        own = {name: it for name, it in owner.named_buffers(recurse=False) if f"{path}.{name}".lstrip(".") not in saved}
        if not own or not all(it.is_floating_point() and it.ndim <= 1 for it in own.values()):
            continue
        for name, buffer in own.items():
            setattr(owner, name, torch.full_like(buffer, torch.nan, device="cpu"))
        module._init_weights(owner)
        for name, buffer in own.items():
            if not (value := getattr(owner, name)).isnan().any():
                values[f"{path}.{name}".lstrip(".")] = value
            setattr(owner, name, buffer)
    return values
