"""The stand-in for TensorRT-LLM's package."""

from tensorrt_llm.llm import LLM, SamplingParams

__version__ = "1.3.0+standin"
__all__ = ["LLM", "SamplingParams"]
