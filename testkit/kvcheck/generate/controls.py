"""The smallest cases in which each control is a fault, on the model and options of a drawn case."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.control import MARKED, UNSEEN, Control
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Batching, Operation
from kvcheck.cases.ops import SeqAdd, SeqCp, SeqRm
from kvcheck.cases.requests import Request, Wait
from kvcheck.oracle.contract import Duty, judge
from kvcheck.oracle.history import History
from kvcheck.protocols.memory import Target
from kvcheck.protocols.serving import ServingTarget
from kvcheck.protocols.serving_setup import options_of
from kvengine.ext import MemorySpec

_TEXT = (11, 52, 93, 23, 64, 105, 45, 86)
_MANY = 48
_A_BLOCK_OR_MORE = 17
"""So that the control is a hit, like most real faults."""


def memory_controls(target: Target, setup: Case) -> Iterator[Case]:
    spec, prompt = setup.build_model().memory_spec, _decode(0, _TEXT)
    controls: dict[Control, Sequence[Operation]] = {
        Control.TOKEN: [_decode(0, (_TEXT[0], MARKED))],
        Control.COPY: [_decode(0, _TEXT[:2]), _decode(1, _TEXT[2:4]), SeqCp(0, 1)],
    }
    if _sees_back(spec, 4):
        controls[Control.REMOVAL] = [prompt, SeqRm(0, 6, 7)]
        if all(layer.rope or layer.slopes for layer in spec.attention):
            controls[Control.SHIFT] = [prompt, SeqRm(0, 4, 6), SeqAdd(0, -1, 6, 7)]
    for control, ops in controls.items():
        singly = [each for op in ops for each in op.unbatched(Batching.MULTI_TOKEN)]
        forms = (replace(setup, ops=tuple(form), control=control) for form in (ops, singly))
        yield from itertools.islice((case for case in forms if _may_be_sent(target, case)), 1)


def _may_be_sent(target: Target, case: Case) -> bool:
    history = History.empty(case.build_model(), case.memory_options)
    capabilities = target.capabilities(history.model, case.memory_options)
    for op in case.ops:
        ruling = judge(history, op)
        if ruling.duty is Duty.MUST_REFUSE or capabilities.objection(history, op, ruling):
            return False
        history = ruling.after
    return True


def serving_controls(target: ServingTarget, setup: Case) -> Iterator[Case]:
    model = setup.build_model()
    features = target.features(model, options_of(target, setup))
    n_tokens = 2 if features.as_worker else 1  # a worker may end any answer with its stop token
    length = max(min(_A_BLOCK_OR_MORE, features.capacity - n_tokens - 1), 1)
    shared = tuple(MARKED if 2 * (pos + 1) > length else 1 + pos for pos in range(length))
    controls = {
        Control.TOKEN: [Request(UNSEEN, shared), Request("a", (*shared, _TEXT[0]), n_tokens)],
        Control.CUT: [Request("a", _TEXT[:2], 3)],
    }
    if features.approximate:  # an answer that reuses tokens is then not judged
        del controls[Control.TOKEN]
    if _sees_back(model.memory_spec, _MANY) and not features.as_worker:
        controls[Control.FAR_TOKEN] = [Request("a", (_TEXT[0], MARKED, *range(1, _MANY - 2)))]
    for control, requests in controls.items():
        if len(requests[-1].prompt) + requests[-1].max_tokens <= features.capacity and model.n_vocab > MARKED:
            yield replace(setup, ops=tuple(op for request in requests for op in (request, Wait())), control=control)


def _decode(seq: int, tokens: tuple[int, ...]) -> Decode:
    return Decode((Feed((seq,), tokens),))


def _sees_back(spec: MemorySpec, distance: int) -> bool:
    """Whether some layer is sure to attend to a token so far back."""
    windows = (layer.window for layer in spec.attention if not layer.indexer)
    return any(window is None or (window.size >= distance and not window.chunked) for window in windows)
