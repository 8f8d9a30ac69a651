"""vLLM's model classes with the plugin mixed in. Each is made when vLLM asks for it, and keeps its name."""

from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

from adamk.errors import CheckError
from adamk.runtime.plugins.delegate import Delegate
from adamk.runtime.plugins.reporting import log, show_log
from adamk.runtime.plugins.settings import Settings
from adamk.runtime.plugins.vllm.adapter import Adapter
from adamk.runtime.plugins.vllm.hybrids import is_recurrent
from adamk.runtime.plugins.vllm.runner import model_state
from adamk.runtime.plugins.vllm.scheduling import extend_scheduler

_MODULES = {
    "TransformersForCausalLM": "transformers",  # serves Llama, Qwen2, Phi and each family that is not below
    "TransformersMoEForCausalLM": "transformers",
    "AfmoeForCausalLM": "afmoe",
    "CohereForCausalLM": "commandr",
    "Exaone4ForCausalLM": "exaone4",
    "ExaoneMoeForCausalLM": "exaone_moe",
    "FalconForCausalLM": "falcon",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma4ForCausalLM": "gemma4",
    "Glm4ForCausalLM": "glm4",
    "Glm4MoeForCausalLM": "glm4_moe",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "GraniteMoeSharedForCausalLM": "granitemoeshared",
    "HyperCLOVAXForCausalLM": "hyperclovax",
    "Mamba2ForCausalLM": "mamba2",
    "MiniMaxM2ForCausalLM": "minimax_m2",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "NemotronForCausalLM": "nemotron",
    "NemotronHForCausalLM": "nemotron_h",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
}
_MULTIMODAL = {
    "Cohere2Vision": "cohere2_vision", "Exaone4_5_": "exaone4_5", "Gemma3": "gemma3_mm", "Gemma4": "gemma4_mm",
    "Gemma4Unified": "gemma4_unified", "Glm4v": "glm4_1v", "GlmAsr": "glmasr", "GraniteSpeech": "granite_speech",
    "GraniteSpeechPlus": "granite_speech_plus", "Idefics3": "idefics3", "InternS1": "interns1", "Llava": "llava",
    "LlavaNext": "llava_next", "LlavaNextVideo": "llava_next_video", "LlavaOnevision": "llava_onevision",
    "MiniCPMV4_6": "minicpmv4_6", "MiniCPMV4_7": "minicpmv4_7", "Mistral3": "mistral3", "PaddleOCRVL": "paddleocr_vl",
    "Qwen2Audio": "qwen2_audio", "Qwen2VL": "qwen2_vl", "Qwen2_5_VL": "qwen2_5_vl", "Qwen3VL": "qwen3_vl",
    "SmolVLM": "smolvlm",
}  # fmt: skip
_MODULES |= {f"{family}ForConditionalGeneration": module for family, module in _MULTIMODAL.items()}
STOCK = {name: f"vllm.model_executor.models.{module}" for name, module in _MODULES.items()}
STOCK |= {
    f"Qwen3_5{kind}For{task}": "vllm.models.qwen3_5"
    for kind in ("", "Moe")
    for task in ("CausalLM", "ConditionalGeneration")
}
VERSION = "0.35"
_ONLY_FILE = "model.safetensors"


def __getattr__(name: str) -> type:
    if name not in STOCK:
        raise AttributeError(name)
    return hosted(getattr(import_module(STOCK[name]), name))


@cache
def hosted(stock: Any) -> type:
    from vllm.forward_context import get_forward_context
    from vllm.platforms import current_platform

    class Hosted(stock):  # type: ignore[misc]
        def __new__(cls, **arguments: Any) -> Any:
            """A multimodal model takes the class of its text model from the registry too. That one stays vLLM's."""
            if arguments.get("prefix"):
                return stock(**arguments)
            # Some of vLLM's classes tell the config for quantisation here which of their matrices are fused.
            return object.__new__(cls) if stock.__new__ is object.__new__ else stock.__new__(cls, **arguments)

        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            delegate = Delegate.from_environment("vLLM")
            assert delegate is not None, "these classes are registered only once an artifact is named"
            adapter = Adapter(delegate, vllm_config)
            _scale_queries(vllm_config.model_config.hf_config.get_text_config())
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            # A multimodal model may go on to edit its text model's logits, as Gemma 4's does to suppress tokens.
            text: Any = getattr(self, "language_model", self)
            self.adamk, self._stock_logits = adapter, text.compute_logits
            text.compute_logits = self._logits_of_either
            if _has_both_formats_unindexed(Path(vllm_config.model_config.model), vllm_config.load_config.load_format):
                self.allow_patterns_overrides = [_ONLY_FILE]
            if current_platform.is_cuda():  # The CPU's runner replays nothing, and refuses a model with this method.
                self.get_model_state_cls = partial(model_state, any(map(is_recurrent, self.modules())))

        def process_weights_after_loading(self) -> None:
            if hook := getattr(super(), "process_weights_after_loading", None):
                hook()
            self.adamk.start(self)

        def forward(
            self,
            input_ids: Tensor | None,
            positions: Tensor,
            intermediate_tensors: Any = None,
            inputs_embeds: Tensor | None = None,
            **others: Any,
        ) -> Any:
            layers = partial(super().forward, intermediate_tensors=intermediate_tensors, **others)
            with self.adamk.delegate.reading_weights():
                if inputs_embeds is None and input_ids is not None:
                    context, head = get_forward_context(), self._stock_logits
                    if (hidden := self.adamk.decode(context, input_ids, positions, layers, head)) is not None:
                        return hidden
                self.adamk.leave_to_engine()
                return layers(input_ids, positions, inputs_embeds=inputs_embeds)

        def _logits_of_either(self, hidden_states: Tensor) -> Any:
            if (logits := self.adamk.logits_of(hidden_states)) is not None:
                return logits
            with self.adamk.delegate.reading_weights():
                return self._stock_logits(hidden_states)

    Hosted.__name__ = Hosted.__qualname__ = stock.__name__
    return Hosted


def _has_both_formats_unindexed(folder: Path, load_format: str) -> bool:
    """Without an index, vLLM would load Mistral's own file as one more shard of transformers' format."""
    is_alone = (folder / _ONLY_FILE).is_file() and not (folder / f"{_ONLY_FILE}.index.json").exists()
    return load_format == "hf" and is_alone and any(folder.glob("consolidated*.safetensors"))


def _scale_queries(config: Any) -> None:
    """Ministral 3's queries grow with the position, long after any comparison at start-up could see it.

    vLLM reads that setting only as Mistral's own files spell it, and its steps would lack what the kernel's have.
    """
    if config.model_type == "ministral3" and (beta := config.rope_parameters.get("llama_4_scaling_beta")):
        key = "original_max_position_embeddings"
        config.llama_4_scaling = {"beta": beta, key: config.rope_parameters[key]}


def register_models() -> None:
    """Can be called again: an architecture that has been replaced no longer names one of vLLM's classes."""
    import vllm

    if not f"{vllm.__version__}.".startswith(f"{VERSION}."):
        _decline(f"The plugin is written for vLLM {VERSION}, and this is {vllm.__version__}.")
        return
    extend_scheduler(_check_architecture)
    for architecture, entry in list(vllm.ModelRegistry.models.items()):
        name = getattr(entry, "class_name", "")
        if name in STOCK and entry.module_name == STOCK[name]:
            # By name, so that the classes are imported only where a model runs, and CUDA is started only there.
            vllm.ModelRegistry.register_model(architecture, f"{__name__}:{name}")


def _check_architecture(architecture: str) -> None:
    """With any other class, nothing of the plugin runs that could decline."""
    import vllm

    if getattr(vllm.ModelRegistry.models.get(architecture), "module_name", None) != __name__:
        _decline(f"vLLM serves {architecture} with a class that the plugin does not extend.")


def _decline(reason: str) -> None:
    if (settings := Settings.from_environment()) and settings.strict:
        raise CheckError(f"The megakernel cannot take over from vLLM. {reason}")
    show_log()
    log.warning("The megakernel is not in use, and vLLM runs its own steps. %s", reason)
