"""The commands that move and prune artifacts."""
