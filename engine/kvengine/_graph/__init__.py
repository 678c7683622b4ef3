"""Tensors and ops, and the way from a recorded graph to a running plan."""
