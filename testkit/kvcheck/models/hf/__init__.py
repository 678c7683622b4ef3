"""Long-tail models that transformers computes."""
