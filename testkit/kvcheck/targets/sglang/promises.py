"""What SGLang is sure to reuse."""

from kvcheck import AnyModel
from kvcheck.ext import Options, Source
from kvcheck.targets.sglang.options import STATES_OF_A_REQUEST, pool_of, room_for

_FEWEST_LOADED = 10
"""HiCache leaves a shorter stretch on the host."""


def promised(model: AnyModel, options: Options, source: Source) -> int:
    if options["sessions"] == "streaming":  # a session keeps its tokens to itself
        is_continued = source.query.prompt[:-1][: source.n_computed + 1] == source.earlier.text()
        return source.n_computed if is_continued and not source.since else 0
    n_tokens = _reusable(model, options, source)
    n_tokens -= n_tokens % int(options["page_size"])
    queries = [*(each.query for each in source.all_requests), source.query]
    n_taken = sum(room_for(query.length, options) for query in queries)
    if model.memory_spec.states and STATES_OF_A_REQUEST * len(queries) > options["n_states"]:
        return 0 if source.since else n_tokens
    if not source.since or n_taken <= pool_of(options):
        return n_tokens
    is_copied = options["hicache"] != "none" and options["hicache_write_policy"] == "write_through"
    if is_copied and n_taken <= options["hicache_ratio"] * pool_of(options) and not model.memory_spec.states:
        return n_tokens - _FEWEST_LOADED
    return 0


def _reusable(model: AnyModel, options: Options, source: Source) -> int:
    """A window or a state cannot be rewound."""
    if options.get("mamba_radix_cache_strategy", "no_buffer") != "no_buffer":
        is_whole_chunk = options["n_batch"] is None and not source.earlier.reused
        has_a_checkpoint = is_whole_chunk and source.n_shared >= source.n_prompt
        return source.n_prompt - source.n_prompt % int(options["mamba_chunk_size"]) if has_a_checkpoint else 0
    has_all_tokens = not model.memory_spec.states and options.get("disable_hybrid_swa_memory", True)
    return source.n_shared if has_all_tokens or source.goes_on else 0
