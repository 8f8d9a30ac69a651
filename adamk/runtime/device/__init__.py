"""Loads and launches an artifact's kernels."""
