"""All of vLLM's engine: its scheduler, its GPU model runner and its Triton kernels."""
