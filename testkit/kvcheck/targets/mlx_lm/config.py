"""Spelling a config.json for mlx-lm.

mlx-lm reads the keys that published checkpoints have. transformers has since renamed some, and fills in defaults for
others. A key that is spelt wrongly here changes the model's arithmetic, so it sets cases aside and makes no finding.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_DERIVED: dict[str, Callable[[Config], Config]] = {
    "mamba2": lambda c: {"intermediate_size": c["expand"] * c["hidden_size"]},
    "granitemoehybrid": lambda c: {"time_step_limit": c.get("time_step_limit") or (0.0, math.inf)},
}


def respell(folder: Path) -> None:
    """Add to the folder's config.json. What it already says stays."""
    path = folder / "config.json"
    given = json.loads(path.read_text(encoding="utf-8"))
    config = _defaults(folder) | given
    config = _rope(config) | config
    derive = _DERIVED.get(config["model_type"])
    config = config | (derive(config) if derive else {}) | given
    path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _defaults(folder: Path) -> Config:
    """Every key that transformers has for this type, under each of its names. mlx-lm depends on transformers."""
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # a type that only mlx-lm has
        return {}
    full = config.to_dict()
    aliases = {alias: full[name] for alias, name in config.attribute_map.items() if name in full}
    return {key: value for key, value in (aliases | full).items() if value is not None and not key.startswith("_")}


def _rope(config: Config) -> Config:
    """The flat keys that `rope_parameters` replaced."""
    parameters = config.get("rope_parameters") or {}
    local = parameters.get("sliding_attention") or {}
    usual = parameters.get("full_attention") or local or parameters
    flat = {key: usual[key] for key in ("rope_theta", "partial_rotary_factor") if key in usual}
    if "rope_theta" in local:
        flat["rope_local_base_freq"] = local["rope_theta"]
    if usual.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in usual.items() if key not in flat}
        flat["rope_scaling"] = {**scaling, "type": usual["rope_type"]}
    return flat
