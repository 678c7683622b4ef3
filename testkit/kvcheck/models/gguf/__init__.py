"""Long-tail models that llama.cpp computes."""
