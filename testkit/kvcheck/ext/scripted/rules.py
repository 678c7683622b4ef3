"""What a library whose caches are dense arrays has no call for."""

from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import SeqCp, SeqRm
from kvcheck.oracle.contract import Ruling, edited
from kvcheck.oracle.history import History
from kvcheck.protocols.dense import is_invalid, leaves_a_gap
from kvcheck.protocols.memory import Rule
from kvengine import Model

OPS = ("decode", "seq_rm", "seq_cp", "seq_keep", "clear", "save", "load")
LIMITS = {"n_ctx": 2**14, "n_seq_max": 65, "n_ubatch": 1024, "n_rollback": 256}
"""Neither library has any. These keep a padded batch small."""


def rewinds_lossy_cache(history: History, op: Operation, ruling: Ruling) -> bool:
    """Whether the operation rewinds a cache that may have forgotten something. Only an exact model is sure not to."""
    model = history.model
    lossless = isinstance(model, Model) and model.memory_spec.kind in ("kv", "sparse")
    lossless &= history.options.max_kv_size is None
    changes = edited(history, op, ruling.after) if isinstance(op, SeqRm | SeqCp) and not lossless else ()
    return any(0 < len(new.entries) < len(old.entries) for old, new in changes)


PRECONDITIONS = (
    Rule("the library does not validate tokens, rows or saved caches, so they must be valid", is_invalid),
    Rule("a cache starts at position 0 and can lose only its tail", leaves_a_gap),
)
