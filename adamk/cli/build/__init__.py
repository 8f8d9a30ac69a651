"""The commands that describe, build and compare deployments."""
