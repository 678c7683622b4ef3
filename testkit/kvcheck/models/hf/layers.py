"""Dropping layers from a Hugging Face config, in each of the ways that configs describe their layers."""

from collections.abc import Mapping
from typing import Any

from kvcheck.models.sizes import few_layers

COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_blocks",
)
_MEMBERS = (
    "attn_layer_indices cross_attention_layers full_attn_idxs hybrid_layer_ids index_layers local_layer_ids "
    "mlp_only_layers moe_layers"
)
"""Each lists the layers that are of some kind."""
_LEADING = "first_k_dense_replace max_window_layers moe_layer_start_index num_dense_blocks num_dense_layers"
"""Each counts the first layers, which are of some kind."""
_PERIODS = {
    "attn_layer_period": "attn_layer_offset",
    "expert_layer_period": "expert_layer_offset",
    "decoder_sparse_step": None,
    "global_attention_every_n_layers": None,
    "global_attn_every_n_layers": None,
    "moe_layer_interval": None,
}
"""With the key that says which layer of a period is the special one. Without one, it is the last."""


def with_few_layers(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to change. The user may have `given` a number of layers, a list with an item for each, or a period."""
    config = {**config, **{key: given[key] for key in given if key in _PERIODS or key in _PERIODS.values()}}
    n = next((config[key] for key in COUNTS if config.get(key)), 0)
    if not n:
        return {}
    lists = {k: v for k, v in config.items() if isinstance(v, list) and len(v) == n and _is_by_layer(k)}
    members = {key: config[key] for key in _MEMBERS.split() if config.get(key)}
    leading = {key: config[key] for key in _LEADING.split() if config.get(key)}
    periods = {key: config[key] for key in _PERIODS if (config.get(key) or 1) > 1}
    special = {int(layer): values for layer, values in (config.get("per_layer_config") or {}).items()}
    first_sharing = n - (config.get("num_kv_shared_layers") or 0)
    sources = lists.pop("kv_source_layers", range(n))
    kinds = [
        (
            *(values[i] if isinstance(values[i], str) else bool(values[i]) for values in lists.values()),
            *(i in layers for layers in members.values()),
            *(i < end for end in leading.values()),
            *(i % period == config.get(_PERIODS[key] or "", period - 1) for key, period in periods.items()),
            repr(special.get(i)),
            i >= first_sharing or sources[i] != i,
        )
        for i in range(n)
    ]
    counts = [given[key] for key in COUNTS if key in given]
    counts += [len(value) for key, value in given.items() if isinstance(value, list) and _is_by_layer(key)]
    kept = few_layers(kinds, periodic=bool(periods), count=next(iter(counts), None))

    changes: dict[str, Any] = {key: len(kept) for key in COUNTS if config.get(key)}
    changes |= {key: [values[i] for i in kept] for key, values in lists.items()}
    changes |= {key: [new for new, i in enumerate(kept) if i in layers] for key, layers in members.items()}
    changes |= {key: sum(i < end for i in kept) for key, end in leading.items()}
    if special:
        changes["per_layer_config"] = {str(new): special[i] for new, i in enumerate(kept) if i in special}
    if first_sharing < n:
        changes["num_kv_shared_layers"] = sum(i >= first_sharing for i in kept)
    if config.get("kv_source_layers"):
        owners = [new for new, i in enumerate(kept) if sources[i] == i]
        changes["kv_source_layers"] = [
            new if new in owners else max(o for o in owners if o < new and kept[o] <= sources[i])
            for new, i in enumerate(kept)
        ]
    if "encoder_layers" in config:  # a decoder that stands alone still sizes its cache by this
        changes["encoder_layers"] = len(kept)
    if "moe_layer_end_index" in config:
        changes["moe_layer_end_index"] = len(kept) - 1
    return changes


def _is_by_layer(key: str) -> bool:
    words = ("layer", "_list", "_pattern", "intermediate_size")
    return key not in _MEMBERS.split() and not key.endswith("_ids") and any(word in key for word in words)
