"""The OpenAI-compatible HTTP server in state of the serving engine."""
