"""Finding and binding a llama.cpp build."""
