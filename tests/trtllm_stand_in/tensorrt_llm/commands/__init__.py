"""The stand-in for the commands."""
