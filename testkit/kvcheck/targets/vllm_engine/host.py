"""Importing vLLM for this machine, offline and with every address on loopback."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping

from kvcheck import UsageError
from kvcheck.targets.vllm_engine.interpreter import adjust_the_interpreter

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "TRITON_F32_DEFAULT": "ieee",  # a card would round the factors of a float32 product to 10 bits
}


@functools.cache
def has_a_card() -> bool:
    """It asks the driver's management library, which starts no device."""
    import torch

    return bool(torch.cuda.device_count())


def prepare(instead: Mapping[str, str]) -> None:
    os.environ.update({**ENVIRONMENT, **instead})
    if not has_a_card():
        importlib.import_module("kvcheck.targets.vllm_engine.cardless")
        adjust_the_interpreter()


@functools.cache
def load() -> None:
    """It takes seconds."""
    if "kvcheck.targets.vllm.host" in sys.modules:
        raise UsageError("vllm and vllm-engine cannot run in one process, since each gives vLLM its platform")
    prepare({})
    importlib.import_module("kvcheck.targets.vllm_engine.server")
