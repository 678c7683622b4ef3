"""How far the smallest faults move a model's logits. A fault under the tolerance cannot be caught."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import ContextOptions
from kvcheck.cases.decode import Feed
from kvcheck.errors import UsageError
from kvcheck.explain.distortion import Distortion, distorted_logits, keys_of
from kvcheck.oracle.history import Entry, History, Record, sees
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import relative_errors
from kvengine import Model
from kvengine.ext import AttentionSpec, MemorySpec

LOST, OFF_BY_ONE, WINDOW, STALE = "one token lost", "one position off", "the window off by one", "a stale state"


def sensitivity(
    model: Model, *, n_tokens: int = 16, probes: Sequence[int] = (1, 101), seed: int = 0, stride: int = 1
) -> dict[str, list[float]]:
    """For each kind of fault that the model can have, its effect at each place where it can strike.

    The effect is the larger relative L2 error of the probe tokens' logits, each decoded right after the sequence.
    For a long sequence, a `stride` takes only every so many places, counting back from the last.
    """
    if stride < 1:
        raise UsageError(f"the stride must be 1 or more, not {stride}")
    n_tokens = min(n_tokens, model.memory_spec.n_positions - 1)
    tokens = tuple((seed * 53 + 7 + i * (37 + i)) % model.n_vocab for i in range(n_tokens))
    entries = History.empty(model, ContextOptions(n_seq_max=1)).fed(Feed((0,), tokens)).seqs[0].entries
    reference_logits(model, (), entries)
    effects: dict[str, list[float]] = {}
    right = {}
    for fault, length, distortion in _faults(model.memory_spec, entries, stride):
        errors = []
        for token in probes:
            probe = Entry(Record(token % model.n_vocab, length + 1), length)
            if (length, token) not in right:
                right[length, token] = distorted_logits(model, entries[:length], probe, Distortion())
            wrong = distorted_logits(model, entries[:length], probe, distortion)
            errors.append(float(relative_errors(wrong, right[length, token])))
        if max(errors) > 1e-12 or not model.memory_spec.indexers:  # else no probe selects the token
            effects.setdefault(fault, []).append(max(errors))
    return effects


def _faults(spec: MemorySpec, entries: Sequence[Entry], stride: int) -> Iterator[tuple[str, int, Distortion]]:
    """Each with the length of the sequence that it strikes."""
    n, keys = len(entries), keys_of(entries)
    for i, key in list(enumerate(keys))[(n - 1) % stride :: stride]:
        seeing = [layer for layer in spec.attention if layer.window is None or sees(layer.window, n, key.pos)]
        if seeing:
            yield LOST, n, Distortion(keys=keys[:i] + keys[i + 1 :])
        if any(layer.rope for layer in seeing):
            yield OFF_BY_ONE, n, Distortion(keys=[*keys[:i], key._replace(turn=1), *keys[i + 1 :]])
    for length in range((n - 1) % stride + 1, n + 1, stride):
        if any(
            sees(w, length, pos) != sees(replace(w, size=w.size + 1), length, pos)
            for w in spec.windows
            for pos in range(length)
        ):
            yield WINDOW, length, Distortion(spec=_wider)
        if spec.states:
            previous = entries[length - 2].record if length > 1 else None
            yield STALE, length, Distortion(states=[state.name for state in spec.states], state_of=previous)


def _wider(spec: AttentionSpec) -> AttentionSpec:
    return replace(spec, window=spec.window and replace(spec.window, size=spec.window.size + 1))
