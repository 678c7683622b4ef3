"""Which faults a run could not have shown."""

import statistics
from collections.abc import Mapping
from typing import Any

from kvcheck.cases.case import ContextOptions, split_settings
from kvcheck.explain.sensitivity import sensitivity
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import tolerance
from kvcheck.targets.protocol import Target
from kvcheck.targets.setup import blank_case, option_draws
from kvengine import Model


def hidden_faults(target: Target, arch: str, fixed: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each cache type that is drawn: the smallest faults whose typical effect is under its tolerance."""
    model, given = blank_case(target, arch, fixed).build_model(), split_settings(fixed)[1]
    if not isinstance(model, Model):
        return {}
    effects = {fault: statistics.median(sizes) for fault, sizes in sensitivity(model, probes=(1,)).items()}
    drawn = [given["cache_type"]] if "cache_type" in given else option_draws(target, model).get("cache_type", ["f32"])
    hidden = {}
    for cache_type in dict.fromkeys(drawn):
        options = ContextOptions(**{**given, "cache_type": cache_type})
        history = History.empty(model, options)
        allowed = tolerance(history, history.seqs[0], target.capabilities(model, options).arithmetic)
        if faults := tuple(fault for fault, effect in effects.items() if effect < allowed):
            hidden[cache_type] = faults
    return hidden
