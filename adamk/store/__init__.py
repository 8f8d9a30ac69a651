"""The local store: artifacts and blobs by digest, written whole or not at all, and pruned."""
