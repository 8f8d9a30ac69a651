"""Timing, limits, baselines and references, which verify, tune and bench share."""
