"""Making vLLM run offline and without a device. Import this before anything else of vLLM's."""

import importlib
import logging
import os

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_CONFIGURE_LOGGING="0")
logging.getLogger("vllm").setLevel(logging.CRITICAL)
logging.getLogger("torch._library.triton").setLevel(logging.ERROR)


def _choose_platform() -> None:
    """The same one on every machine, whether or not it has a GPU."""
    platforms = importlib.import_module("vllm.platforms")
    traits = {"device_type": "cpu", "support_hybrid_kv_cache": classmethod(lambda cls: True)}
    vars(platforms)["_current_platform"] = type("NoDevice", (platforms.interface.UnspecifiedPlatform,), traits)()


_choose_platform()
