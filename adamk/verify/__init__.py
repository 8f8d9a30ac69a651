"""Whether an artifact is right on this host."""
