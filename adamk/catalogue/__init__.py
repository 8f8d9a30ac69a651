"""Lists of items that an output can be restricted to: from their files to stored prefix trees of tokens."""
