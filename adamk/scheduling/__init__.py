"""Decides what the device does next. It touches no tensor, so a server and a plan run the very same code."""
