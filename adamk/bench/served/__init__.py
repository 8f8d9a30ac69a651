"""The end-to-end benchmark: `adamk serve` in a process of its own, timed from a client over HTTP."""
