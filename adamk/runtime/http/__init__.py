"""The HTTP server in front of the serving engine, with the APIs of OpenAI and Anthropic."""
