"""The end-to-end benchmark: `adamk serve` in a process of its own, timed from a client over HTTP."""

from adamk.bench.served.end_to_end import ServedRun

__all__ = ["ServedRun"]
