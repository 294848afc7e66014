"""Which batches get a graph."""
