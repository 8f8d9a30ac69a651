"""The commands that run an artifact."""
