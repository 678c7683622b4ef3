"""Blocks that architectures are composed from. Each declares its weights and memory, and builds its nodes."""
