"""Runs a graph op by op, in PyTorch."""
