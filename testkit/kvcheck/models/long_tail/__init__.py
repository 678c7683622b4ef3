"""Tiny models of the architectures that transformers and llama.cpp have, and the engine has not."""
