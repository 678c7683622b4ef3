"""vLLM's engine core and scheduler, with kvcheck as the worker.

Reproducers quote every module here but `target`, `options`, `promises`, `connectors` and `release`.
A path in brackets names the code, under `vllm/v1/`, that a rule was read from.
"""
