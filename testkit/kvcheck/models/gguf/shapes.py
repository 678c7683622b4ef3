"""New shapes for a file's tensors once its metadata has shrunk, worked out without llama.cpp.

Each size of a tensor is recognised as a formula of the old metadata, and replaced by that formula of the new. Sizes
often coincide, so the tensor's name and the axis say which formulas to try, and in what order.
"""

import re
from collections.abc import Sequence

from kvcheck.models.gguf.header import Header
from kvengine.ext import Shape

_FORMULAS = (
    (r"(token_embd|output)\.", "vocab embd"),
    (r"position_embd", "ctx embd"),
    (r"rope_", "pairs"),
    (r"ffn_gate_inp\.|exp_probs", "experts embd"),
    (r".*_shexp", "embd shared ff_exps ff"),
    (r".*_(ch)?exps", "embd ff_exp ff two_ff_exp"),
    (r"ffn_(up|gate|down)|channel_mix_(key|value)", "embd ff two_ff"),
    (r"time_mix_[agvw][12]", "embd decay iclr gate value_residual_mix"),
    (r"time_mix_lerp", "embd mixes"),
    (r"attn_[qk]_norm", "key q k heads kv_heads"),
    (r"attn_(q_a|kv_a)", "embd q_rank kv_rank latent"),
    (r"attn_q_b", "q_rank q"),
    (r"attn_(k|v|kv)_b", "kv_rank unrotated value heads expanded"),
    (r"attn_qkv", "embd qkv ssm_conv"),
    (r"attn_gate", "embd inner out heads"),
    (r"attn_q", "embd q two_q"),
    (r"attn_k", "embd k"),
    (r"attn_v", "embd v"),
    (r"attn_(output|sinks)", "embd out heads"),
    (r"ssm_norm", "state inner_by_group groups"),
    (r"ssm_", "embd inner two_inner ssm_in ssm_conv ssm_x state rank two_rank groups kernel"),
    (r"shortconv", "embd three_embd short"),
    (r"", "embd"),
)
_WRITES_TO_THE_STREAM = re.compile(r"attn_output|ffn_down|ssm_out|channel_mix_value")


def reshaped(old: Header, new: Header, kept: Sequence[int]) -> dict[str, Shape]:
    """The tensors of the `kept` layers, renumbered. A size that no formula explains is 0."""
    tensors = {name: _shape(name, old, new, 0, 0) for name in old.tensors if not name.startswith("blk.")}
    for layer, source in enumerate(kept):
        for kind in sorted(old.names_in(source)):
            tensors[f"blk.{layer}.{kind}"] = _shape(f"blk.{source}.{kind}", old, new, source, layer)
    return tensors


def _shape(name: str, old: Header, new: Header, source: int, layer: int) -> Shape:
    kind, shape = re.sub(r"^blk\.\d+\.", "", name), old.tensors[name]
    formulas = next(names for pattern, names in _FORMULAS if re.match(pattern, kind)).split()
    before, after = _sizes(old, source, old.n_vocab), _sizes(new, layer, new.metadata["vocab_size"])
    if _WRITES_TO_THE_STREAM.match(kind):
        stream_axis = max(len(shape) - 2, 0)
    else:
        stream_axis = len(shape) - 1 if len(shape) > 1 and not kind.endswith(".bias") else -1
    sizes = []
    for axis, size in enumerate(shape):
        order = sorted(formulas, key=lambda formula: (formula == "embd") != (axis == stream_axis))
        if axis == 0 and ("exps" in kind or (len(shape) == 3 and kind.startswith("attn"))):
            order = ["experts" if "exps" in kind else "heads", *order]
        sizes.append(1 if size == 1 else next((after[formula] for formula in order if before[formula] == size), 0))
    return tuple(sizes)


def _sizes(header: Header, layer: int, n_vocab: int) -> dict[str, int]:
    def of(key: str) -> int:
        return int(header.of_layer(key, layer) or 0)

    embd, ff, heads = of("embedding_length"), of("feed_forward_length"), of("attention.head_count")
    kv_heads = of("attention.head_count_kv") or heads
    key = of("attention.key_length_mla") or of("attention.key_length") or embd // max(heads, 1)
    value = of("attention.value_length_mla") or of("attention.value_length") or embd // max(heads, 1)
    rotated, ff_exp = of("rope.dimension_count") or key, of("expert_feed_forward_length") or ff
    inner, state, rank, groups = (of(f"ssm.{k}") for k in ("inner_size", "state_size", "time_step_rank", "group_count"))
    return {
        "embd": embd,
        "three_embd": 3 * embd,
        "vocab": n_vocab,
        "ctx": of("context_length"),
        "ff": ff,
        "two_ff": 2 * ff,
        "ff_exp": ff_exp,
        "two_ff_exp": 2 * ff_exp,
        "experts": of("expert_count"),
        "shared": of("expert_shared_feed_forward_length"),
        "ff_exps": ff_exp * max(of("expert_shared_count"), 1),
        "heads": heads,
        "kv_heads": kv_heads,
        "key": key,
        "value": value,
        "pairs": rotated // 2,
        "q": heads * key,
        "two_q": 2 * heads * key,
        "k": kv_heads * key,
        "v": kv_heads * value,
        "out": heads * value,
        "qkv": (heads + kv_heads) * key + kv_heads * value,
        "q_rank": of("attention.q_lora_rank"),
        "kv_rank": of("attention.kv_lora_rank"),
        "unrotated": key - rotated,
        "latent": of("attention.kv_lora_rank") + rotated,
        "expanded": heads * (key - rotated + value),
        "inner": inner,
        "two_inner": 2 * inner,
        "inner_by_group": inner // max(groups, 1),
        "groups": groups,
        "state": state,
        "rank": rank,
        "two_rank": 2 * rank,
        "ssm_x": rank + 2 * state,
        "ssm_conv": inner + 2 * groups * state,
        "ssm_in": 2 * inner + 2 * groups * state + rank,
        "kernel": of("ssm.conv_kernel"),
        "short": of("shortconv.l_cache"),
        "mixes": 6,
        **{name: of(f"attention.{name}_lora_rank") for name in ("decay", "iclr", "gate", "value_residual_mix")},
    }
