"""`adamk bench` and its modes."""
