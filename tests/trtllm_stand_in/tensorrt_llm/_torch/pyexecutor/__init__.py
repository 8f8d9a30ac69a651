"""The stand-in for the executor."""
