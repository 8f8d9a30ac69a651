"""Quantised checkpoints as GPTQ's and AWQ's tools, compressed-tensors and FP8 exporters write them."""
