"""A checkpoint's tensors under the names and in the layouts that they are published in, and an adapter's."""
