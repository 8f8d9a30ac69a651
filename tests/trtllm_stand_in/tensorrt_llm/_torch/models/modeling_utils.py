"""The registry of model classes, which behaves as _torch/models/modeling_utils.py does at 00458fc2."""

import importlib

MODEL_CLASS_MAPPING = {}

_ZOO = "tensorrt_llm._torch.models."
# _torch/models/_arch_index.py, 01bffee1
_BUILT_IN = {
    "Glm4MoeForCausalLM": f"{_ZOO}modeling_glm",
    "LlamaForCausalLM": f"{_ZOO}modeling_llama",
    "MistralForCausalLM": f"{_ZOO}modeling_mistral",
    "MixtralForCausalLM": f"{_ZOO}modeling_mixtral",
    "NemotronForCausalLM": f"{_ZOO}modeling_nemotron",
    "Phi3ForCausalLM": f"{_ZOO}modeling_phi3",
    "Qwen2ForCausalLM": f"{_ZOO}modeling_qwen",
    "Qwen2MoeForCausalLM": f"{_ZOO}modeling_qwen_moe",
    "Qwen3ForCausalLM": f"{_ZOO}modeling_qwen3",
    "Qwen3MoeForCausalLM": f"{_ZOO}modeling_qwen3_moe",
}
_declared = {}
"""The modules that a worker was told to import instead."""
_history = []


def register_auto_model(name):
    """A built-in class takes only an empty place."""

    def register(cls):
        _history.append((name, cls))
        if name not in MODEL_CLASS_MAPPING or not cls.__module__.startswith(_ZOO):
            MODEL_CLASS_MAPPING[name] = cls
        return cls

    return register


def get_registered_model_class(name):
    """It imports one module at most, and asks that module for nothing."""
    if name not in MODEL_CLASS_MAPPING and (module := (_BUILT_IN | _declared).get(name)):
        importlib.import_module(module)
    return MODEL_CLASS_MAPPING.get(name)


def export_external_model_modules():
    modules = {name: cls.__module__ for name, cls in MODEL_CLASS_MAPPING.items()}
    return _declared | {name: module for name, module in modules.items() if not module.startswith(_ZOO)}


def register_external_model_modules(modules):
    """It imports nothing. What an earlier `LLM` declared is dropped, and comes back if it is declared again."""
    if modules == _declared:
        return
    _declared.clear()
    _declared.update(modules)
    MODEL_CLASS_MAPPING.clear()
    for name, cls in _history:
        if cls.__module__ == (_BUILT_IN | modules).get(name):
            MODEL_CLASS_MAPPING[name] = cls
