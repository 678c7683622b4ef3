"""Telling a model that the target computes differently from a cache that is wrong."""

import contextlib

import numpy as np

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.ops import Decode, Feed
from kvcheck.errors import Unsupported
from kvcheck.oracle.history import History
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import relative_errors, tolerance
from kvcheck.targets.driver import Driver
from kvcheck.targets.protocol import Target
from kvengine import Model, Refused


def require_same_arithmetic(target: Target, case: Case) -> None:
    """Raise `Unsupported` if the target differs from the oracle before any cache is involved.

    That is in a forward pass, if the session has one; else in one short batch, in a fresh context.
    """
    model, options = case.build_model(), ContextOptions(n_seq_max=1)
    capabilities = target.capabilities(model, options)
    if case.self_replay or not isinstance(model, Model) or capabilities.shares_arithmetic:
        return
    try:
        session = target.open(model, options)
    except Unsupported:
        return
    windows = [] if hasattr(session, "forward") else [window.size for window in model.memory_spec.windows]
    n_tokens = min(24, model.memory_spec.n_positions, *windows)
    op = Decode((Feed((0,), tuple((7 + 37 * i) % model.n_vocab for i in range(n_tokens))),))
    before = History.empty(model, options)
    with contextlib.closing(Driver(session, capabilities)) as driver:
        try:
            got = session.forward(op.feeds[0].tokens) if hasattr(session, "forward") else driver.send(before, op)
        except Refused:
            return
    after = before.after(op)
    wanted = reference_logits(model, (), after.seqs[0].entries)
    if np.shape(got) == wanted.shape:
        allowed = tolerance(after, after.seqs[0], capabilities.arithmetic)
        if relative_errors(np.asarray(got), wanted).max() > allowed < after.seqs[0].entries[-1].record.margin:
            raise Unsupported("the model's arithmetic differs from the oracle's before any cache is involved")
