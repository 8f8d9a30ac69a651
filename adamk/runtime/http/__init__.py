"""The OpenAI-compatible HTTP server in front of the serving engine."""
