"""LMCache's multiprocess connector and server, under the `vllm` target's engine and worker.

Reproducers quote `quiet`, `process`, `wire` and `deployment`.
A path in brackets names the code, under `lmcache/`, that a rule was read from.
"""
