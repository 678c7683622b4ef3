"""vLLM's own command line, with or without a card: `python -m kvcheck.targets.vllm_engine serve MODEL ...`."""

import os

from kvcheck.targets.vllm_engine import host

if __name__ == "__main__":
    host.prepare({"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOGGING_LEVEL": "INFO"})
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that the engine's process has the same platform
    from vllm.entrypoints.cli.main import main

    main()
