"""The stand-in for the PyTorch backend."""
