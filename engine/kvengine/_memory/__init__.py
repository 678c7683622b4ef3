"""The real memories, and the operations over them."""
