"""Which faults a run could not have shown."""

import statistics
from collections.abc import Mapping
from typing import Any

from kvcheck.cases.case import ContextOptions, split_settings
from kvcheck.fuzz.maker import option_draws
from kvcheck.models.catalogue import build_model
from kvcheck.oracle.history import History
from kvcheck.oracle.sensitivity import sensitivity
from kvcheck.oracle.tolerance import tolerance
from kvcheck.targets.protocol import Target
from kvengine import Model


def hidden_faults(target: Target, arch: str, fixed: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """For each cache type that is drawn: the smallest faults whose typical effect is under its tolerance."""
    hparams, given = split_settings(fixed)
    model = build_model(arch, hparams)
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
