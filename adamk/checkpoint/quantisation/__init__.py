"""Quantised checkpoints as GPTQ's and AWQ's tools, compressed-tensors, ModelOpt and others write them."""
