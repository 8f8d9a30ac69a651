"""The registry of model classes."""

import importlib

MODEL_CLASS_MAPPING = {}


def register_auto_model(name):
    def register(cls):
        if name not in MODEL_CLASS_MAPPING or not cls.__module__.startswith("tensorrt_llm."):
            MODEL_CLASS_MAPPING[name] = cls
        return cls

    return register


def get_registered_model_class(name):
    if name not in MODEL_CLASS_MAPPING:
        importlib.import_module("tensorrt_llm._torch.models.stock")
    return MODEL_CLASS_MAPPING.get(name)
