"""A chat as the model reads and writes it: its template, its replies and calls of tools, and their grammars."""
