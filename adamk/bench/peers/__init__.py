"""Other engines' decode steps, measured in the same run as adamk's."""
