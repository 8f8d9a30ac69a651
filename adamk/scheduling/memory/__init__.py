"""Which sequence has which pages and snapshots of state, and which of them a later prompt can reuse."""
