"""Telling a model that the target computes differently from a cache that is wrong."""

import contextlib
from collections.abc import Sequence

import numpy as np

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.errors import Unsupported
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.history import History
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import Target
from kvengine import Refused


def require_same_arithmetic(target: Target, case: Case, suspect: Sequence[int]) -> None:
    """Raise `Unsupported` if the target differs from the oracle before any cache is involved.

    That is in a forward pass, if the session has one, also over the `suspect` tokens of the sequence that failed;
    else in one short batch, in a fresh context.
    """
    model, options = exact_model(case), ContextOptions(n_seq_max=1)
    if model is None or (capabilities := target.capabilities(model, options)).shares_arithmetic:
        return
    try:
        session = target.open(model, options)
    except Unsupported:
        return
    cacheless = hasattr(session, "forward")
    windows = [] if cacheless else [window.size for window in model.memory_spec.windows]
    usual = [(7 + 37 * i) % model.n_vocab for i in range(min(24, model.memory_spec.n_positions, *windows))]
    before, arithmetic = History.empty(model, options), capabilities.arithmetic
    with contextlib.closing(Driver(session, capabilities)) as driver, contextlib.suppress(Refused):
        for tokens in (usual, suspect) if cacheless else (usual,):
            op = Decode((Feed((0,), tuple(tokens)),))
            got = session.forward(tokens) if cacheless else driver.send(before, op)
            sequence = before.after(op).seqs[0]
            wanted, allowed = reference_logits(model, (), sequence.entries), tolerance(before, sequence, arithmetic)
            comparable = np.shape(got) == wanted.shape and sequence.entries[-1].record.margin > allowed
            if comparable and relative_errors(np.asarray(got), wanted).max() > allowed:
                raise Unsupported("the model's arithmetic differs from the oracle's before any cache is involved")
