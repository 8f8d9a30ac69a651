"""Runs other engines' decode steps on the megakernel. `delegate` is the binding layer that every adapter shares.

vLLM imports this package in each of its processes, so importing it imports nothing else.
"""
