"""A PEFT adapter's adapter_config.json. Every option is honoured, or refused by its name."""

import re
from dataclasses import dataclass
from math import isfinite, sqrt

from adamk.checkpoint.quantisation.settings import Settings
from adamk.errors import InputError

MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload() if that can, and give the saved model as model.source."

_READ = frozenset({
    "alpha_pattern", "base_model_name_or_path", "exclude_modules", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_bias", "peft_type", "r", "rank_pattern", "revision", "target_modules",
    "task_type", "use_dora", "use_rslora",
})  # fmt: skip
# peft saves what these select as whole tensors, which replace the model's.
_IN_THE_TENSORS = frozenset({"bias", "ensure_weight_tying", "modules_to_save"})
# These concern training, or only go with an option that is refused. peft ignores fan_in_fan_out for a linear module.
_IDLE = frozenset({
    "astra_config", "auto_mapping", "corda_config", "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config",
    "lora_dropout", "lora_ga_config", "megatron_core", "peft_version", "qalora_group_size", "runtime_config",
    "unsloth_fixed", "unsloth_training_method",
})  # fmt: skip
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraSettings:
    """A module goes by the name that it has in the adapter."""

    settings: Settings

    def check(self) -> None:
        settings, values = self.settings, self.settings.values
        faults = []
        if str(values.get("peft_type")).upper() != "LORA":
            raise settings.error("peft_type", f"adamk merges only LORA. {MERGE_WITH_PEFT}")
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            faults.append(settings.error("task_type", "The adapter must be for a causal language model."))
        if values.get("init_lora_weights") not in _PLAIN_STARTS:
            faults.append(settings.error("init_lora_weights", "That start changes the base model's weights too."))
        others = (key for key in sorted(values.keys() - _READ - _IN_THE_TENSORS - _IDLE) if values[key])
        faults += [settings.error(key, "adamk does not apply that.") for key in others]
        if faults:
            raise InputError("\n".join([*map(str, faults), MERGE_WITH_PEFT]))

    def flag(self, key: str) -> bool:
        return self.settings.get(key, bool, False)

    def rank(self, module: str) -> int:
        settings, key = self._for(module, "r", "rank_pattern")
        if (rank := settings.get(key, int, 8)) < 1:
            raise settings.error(key, "It must be above 0.")
        return rank

    def scale(self, module: str) -> float:
        settings, key = self._for(module, "lora_alpha", "alpha_pattern")
        alpha, rank = settings.values.get(key, 8), self.rank(module)
        if type(alpha) not in (int, float) or not isfinite(alpha):
            raise settings.error(key, "It must be a number.")
        return float(alpha / (sqrt(rank) if self.flag("use_rslora") else rank))

    def require_target(self, module: str) -> None:
        """peft would pass over the tensors of a module that the settings do not select."""
        targets, layers = (self.settings.values.get(key) for key in ("target_modules", "layers_to_transform"))
        layer = re.search(r"\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else self.settings.get("layers_to_transform", list, [])
        by_layer = layers and not isinstance(targets, str) and module not in self.settings.names("target_modules")
        left_out = {
            "target_modules": targets not in (None, "all-linear") and not self._selects("target_modules", module),
            "exclude_modules": self._selects("exclude_modules", module),
            "layers_to_transform": by_layer and layer and int(layer[1]) not in layers,
        }
        for key in filter(left_out.__getitem__, left_out):
            advice = "Use the settings and the tensors of one and the same adapter."
            raise self.settings.error(key, f"That leaves out '{module}', which has tensors. {advice}")

    def _selects(self, key: str, module: str) -> bool:
        if isinstance(given := self.settings.values.get(key), str):
            return bool(self.settings.pattern(key, given).fullmatch(module))
        return any(f".{module}".endswith(f".{name}") for name in self.settings.names(key))

    def _for(self, module: str, key: str, patterns: str) -> tuple[Settings, str]:
        """Where the module's value stands: under the first pattern that fits, or else under `key`."""
        own = self.settings.inner(patterns)
        fitting = (it for it in own.values if self.settings.pattern(patterns, rf"(.*\.)?({it})$").match(module))
        return next(((own, it) for it in fitting), (self.settings, key))
