"""The paper's experiment: short requests in W4A16 at several batch sizes, prefill included, beside PyTorch."""
