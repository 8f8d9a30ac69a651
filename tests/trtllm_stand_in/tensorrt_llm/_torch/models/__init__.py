"""The stand-in for the model zoo, which is imported only when a model is asked for."""
