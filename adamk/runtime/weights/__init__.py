"""Finds an artifact's weights, and brings them onto a device as its graph wants them."""
