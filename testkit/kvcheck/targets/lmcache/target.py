"""The `vllm` target with `offload=lmcache`, under LMCache's own version and with its catalogue."""

from pathlib import Path

from kvcheck import AnyModel
from kvcheck.ext import Drawn
from kvcheck.targets.lmcache import release
from kvcheck.targets.vllm.options import NOT_FOR_LMCACHE, Menu
from kvcheck.targets.vllm.target import VllmTarget

_SCHEDULERS_OWN = """prefix_caching_hash_algo dynamic_drafts max_num_scheduled_tokens max_num_active_seqs watermark
long_prefill_token_threshold long_prefill_token_threshold_adaptive prefill_schedule_interval enable_chunked_prefill
cache_aware_admission_window cache_aware_admission_threshold encoder_cache_size disable_chunked_mm_input
drafts_span_blocks""".split()  # noqa: SIM905
"""Options that a connector does not see. The `vllm` target draws them, and here they may be set."""


class LmcacheTarget(VllmTarget):
    name = "lmcache"
    catalogue = Path(__file__).with_name("faults")
    examples = 9
    distribution = "lmcache"
    releases = release.TESTED
    replaces = ("vLLM's worker", "LMCache's timers")
    install = release.INSTALL

    def before_fork(self) -> None:
        release.load()

    def options(self, model: AnyModel) -> Menu:
        """vLLM's pool is often small, and by default it caches nothing, so that hits come from LMCache."""
        release.load()
        menu = {name: values for name, values in super().options(model).items() if name not in NOT_FOR_LMCACHE}
        menu |= {name: Drawn(menu[name][:1]).or_set_to(*menu[name]) for name in menu.keys() & _SCHEDULERS_OWN}
        menu |= {"offload": ("lmcache",), "n_spare_blocks": (16, 0, 0, 0, 1, 2, 4, 8)}
        return menu | {"enable_prefix_caching": (True,) if model.memory_spec.states else (False, True, True, True)}
