"""Whether the installed LMCache and vLLM can be checked together."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect

from kvcheck import UsageError
from kvcheck.ext import described
from kvcheck.targets.vllm import connectors, release

TESTED = ("0.5.6", "0.5.7.post1")
VLLM = "0.33.0"
"""The newest that they support."""
INSTALL = f"pip install lmcache vllm=={VLLM}; or, without a GPU, use the python that ci/install-lmcache prints"


def is_installed() -> bool:
    """Without importing it."""
    return importlib.util.find_spec("lmcache") is not None


@functools.cache
def load() -> None:
    if not is_installed():
        raise UsageError(f"LMCache is not installed: {INSTALL}")
    release.load()
    if reason := _obstacle():
        ours, theirs = map(importlib.metadata.version, ("lmcache", "vllm"))
        raise UsageError(
            f"LMCache {ours} cannot be checked with vLLM {theirs}: {reason}. "
            f"kvcheck was tested with LMCache {' and '.join(TESTED)}, on vLLM {VLLM}"
        )


def _obstacle() -> str | None:
    from vllm.v1.core.sched.output import CachedRequestData

    importlib.import_module("kvcheck.targets.lmcache.quiet")
    try:
        connector = importlib.import_module("lmcache.integration.vllm.lmcache_mp_connector")
        importlib.import_module("kvcheck.targets.lmcache.deployment")
    except (ImportError, AttributeError) as error:
        return described(error)[0]
    if not connectors.has_tensors():
        return "that vLLM lays out no tensors without an attention backend"
    if ".resumed_req_ids" in inspect.getsource(connector) and "resumed_req_ids" not in vars(
        CachedRequestData.make_empty()
    ):
        return "its connector reads CachedRequestData.resumed_req_ids, which that vLLM lacks"
    return None
