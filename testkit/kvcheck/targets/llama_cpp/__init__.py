"""llama.cpp as a target, through `llama.h` alone."""
