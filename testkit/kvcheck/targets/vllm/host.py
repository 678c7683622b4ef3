"""Making vLLM run offline and without a device. Import this before anything else of vLLM's."""

import importlib
import logging
import os

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_CONFIGURE_LOGGING="0")
os.environ.update(DO_NOT_TRACK="1", LMCACHE_TRACK_USAGE="false")  # for connectors, which vLLM imports by their names
logging.getLogger("vllm").setLevel(logging.CRITICAL)
logging.getLogger("torch._library.triton").setLevel(logging.ERROR)


def _choose_platform() -> None:
    """The same one on every machine, whether or not it has a GPU."""
    platforms = importlib.import_module("vllm.platforms")
    traits = {"device_type": "cpu", "support_hybrid_kv_cache": classmethod(lambda cls: True)}
    vars(platforms)["_current_platform"] = type("NoDevice", (platforms.interface.UnspecifiedPlatform,), traits)()


_choose_platform()
