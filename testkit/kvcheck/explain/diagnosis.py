"""Explaining wrong logits from the logits alone: try single edits of the history until one gives the same row."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Shift
from kvcheck.cases.outcome import Cause
from kvcheck.explain.distortion import Distortion, Key, distorted_logits, keys_of
from kvcheck.oracle.history import Entry, History, Record, distinct_additions, sees
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import relative_errors
from kvengine import Model
from kvengine.ext import AttentionSpec, HostArray, Window

_MOST_SECONDS = 10.0
_MOST_BYTES, _MOST_TOKENS = 2**28, 10_000
TOO_MANY_TOKENS = "The case has too many tokens for an explanation to be looked for."

Guess = tuple[str, Distortion]


class Event(NamedTuple):
    """An accepted step."""

    number: int
    op: Operation
    before: History
    after: History


@dataclass(frozen=True)
class WrongRow:
    seq: int
    entry: Entry
    got: HostArray
    error: float
    tolerance: float


def has_room_for(model: Model, n_tokens: int) -> bool:
    """An explanation needs the reference's record of each token, with the recurrent states after it."""
    state_bytes = 8 * sum(math.prod(spec.shape) for spec in model.memory_spec.states)
    return n_tokens <= _MOST_TOKENS and n_tokens * state_bytes <= _MOST_BYTES


def explain_row(model: Model, events: Sequence[Event], row: WrongRow) -> tuple[Cause, str]:
    """`row` is the first wrong one of its sequence, in the last event. The tokens before it count as right."""
    if not np.isfinite(row.got).all():
        what = "unwritten or freed memory"
        cause = Cause.WRONG_CONTENTS if model.memory_spec.attention else Cause.WRONG_STATE
        return (
            cause,
            f"{cause.capitalize()}: the logits are not finite, as if sequence {row.seq} read {what}.",
        )
    decodes = [event for event in events if isinstance(event.op, Decode)]
    pieces = [
        piece for _, op, before, after in decodes for piece in distinct_additions(before, cast(Decode, op), after)
    ]
    if not has_room_for(model, sum(len(new) for _, new in pieces)):
        return Cause.UNEXPLAINED, TOO_MANY_TOKENS
    for past, new in pieces:
        reference_logits(model, past, new)  # fills in the records
    suspects = _Suspects(model, events, row)
    deadline = time.monotonic() + _MOST_SECONDS
    for cause, text, distortion in suspects.guesses():
        logits = distorted_logits(model, suspects.past, row.entry, distortion)
        if relative_errors(row.got, logits) <= min(row.tolerance, row.error / 4):
            return cause, text
        if time.monotonic() > deadline:
            return (
                Cause.UNEXPLAINED,
                f"No edit of the history that was tried in {_MOST_SECONDS:g} s gives these logits.",
            )
    return Cause.UNEXPLAINED, "No single edit of the history gives these logits."


class _Suspects:
    """The edits, with those that name a step first: where several fit, that one says most."""

    def __init__(self, model: Model, events: Sequence[Event], row: WrongRow) -> None:
        entries = events[-1].after.seqs[row.seq].entries
        self.past = entries[: entries.index(row.entry)]
        self._model = model
        self._spec = model.memory_spec
        self._events = events
        self._seq = row.seq
        self._query, self._place = row.entry.pos, row.entry.record.place
        self._who = f"sequence {row.seq}"
        self._keys = keys_of(self.past)
        self._own = {entry.record for entry in (*self.past, row.entry)}
        self._seen: dict[Record, tuple[int, int, int]] = {}
        """Every token so far: the sequence and position where it was last, and the step that dropped it, if any."""
        for event in events:
            for seq in sorted(range(len(event.after.seqs)), key=lambda seq: seq == row.seq):
                for record, pos in event.before.seqs[seq].entries:
                    self._seen[record] = (seq, pos, event.number)
            for seq in sorted(range(len(event.after.seqs)), key=lambda seq: seq == row.seq):
                for record, pos in event.after.seqs[seq].entries:
                    if seq == row.seq or self._seen.get(record, (seq,))[0] != row.seq:
                        self._seen[record] = (seq, pos, 0)

    def guesses(self) -> Iterator[tuple[Cause, str, Distortion]]:
        yield from ((Cause.WRONG_STATE, *guess) for guess in self._wrong_states())
        yield from ((Cause.WRONG_WINDOW, *guess) for guess in self._wrong_windows())
        yield from ((Cause.WRONG_SELECTION, *guess) for guess in self._wrong_selections())
        yield from ((Cause.WRONG_ROTATION, *guess) for guess in self._wrong_places())
        families = {
            Cause.WRONG_ROTATION: self._wrong_turns,
            Cause.EXTRA_TOKEN: self._extra_tokens,
            Cause.MISSING_TOKEN: self._missing_tokens,
            Cause.WRONG_CONTENTS: self._wrong_contents,
        }
        for cause, family in families.items() if self._spec.attention else ():
            for where, in_layers in self._layer_kinds():
                for text, keys in family():
                    yield cause, f"{text}{where}.", Distortion(keys=keys, in_layers=in_layers)

    def _layer_kinds(self) -> Iterator[tuple[str, Callable[[AttentionSpec], bool]]]:
        yield "", lambda spec: True
        if len({spec.window is None for spec in self._spec.attention}) > 1:
            yield ", in the window layers", lambda spec: spec.window is not None
            yield ", in the full-attention layers", lambda spec: spec.window is None

    def _name(self, record: Record) -> str:
        seq, pos, dropped = self._seen[record]
        where = f"patch {record.place} at position {pos}" if record.place else f"position {pos}"
        if record in self._own:
            return where
        whose = where if seq == self._seq else f"{where} of sequence {seq}"
        later = seq == self._seq and not dropped
        return whose + (f", removed in step {dropped}" if dropped else ", which comes later" if later else "")

    def _wrong_states(self) -> Iterator[Guess]:
        names = list(dict.fromkeys(spec.name for spec in self._spec.states))
        for states in [names, *([name] for name in names if len(names) > 1)] if names else []:
            what = "recurrent state" if states is names else f"{states[0]} state"
            yield f"Wrong state: the {what} of {self._who} is zero.", Distortion(states=states)
            for record in reversed(self._seen):
                text = f"Wrong state: {self._who} has the {what} from after {self._name(record)}."
                yield text, Distortion(states=states, state_of=record)
            for n, record in enumerate(self._padded, 1):
                text = f"Wrong state: the {what} of {self._who} has taken in {n} more of token 0, as from padding."
                yield text, Distortion(states=states, state_of=record)

    @functools.cached_property
    def _padded(self) -> list[Record]:
        pads = [Entry(Record(0, 0), min(self._query + i, self._spec.n_positions - 1)) for i in range(8)]
        reference_logits(self._model, self.past, pads)
        return [pad.record for pad in pads]

    def _wrong_windows(self) -> Iterator[Guess]:
        for window in self._spec.windows:
            others = {
                f"the window acts as {size}, not {window.size}": (window, Window(size, window.chunked))
                for size in (window.size + 1, window.size - 1, *range(1, min(window.size - 1, 16)))
                if size
            } | {"the window layers see everything": (window, None), "the full layers have a window": (None, window)}
            for text, (old, new) in others.items():
                yield f"Wrong window: {text}.", _with_window(old, new)

    def _wrong_selections(self) -> Iterator[Guess]:
        for top_k in dict.fromkeys(indexer.top_k for indexer in self._spec.indexers):
            yield f"Wrong selection: {self._who} attends to every token, not to {top_k}.", _with_top_k(2**31)
            for other in filter(None, (top_k + 1, top_k - 1)):
                yield f"Wrong selection: {self._who} attends to {other} tokens, not to {top_k}.", _with_top_k(other)
        for name, moves in self._named_moves().items() if self._spec.indexers else ():
            keys = [key._replace(index_turn=-moves.get(key.record, 0)) for key in self._keys]
            yield f"Wrong selection: the index keys of {self._who} were not rotated for {name}.", Distortion(keys=keys)

    def _wrong_places(self) -> Iterator[Guess]:
        if self._place:
            for place in dict.fromkeys((self._place[::-1], (0, 0), *filter(None, (r.place for r in self._seen)))):
                yield f"Wrong rotation: patch {self._place} is turned as for {place}.", Distortion(place=place)
        if any(key.record.place for key in self._keys):
            text = f"Wrong rotation: the patches that {self._who} holds are not turned for their rows and columns."
            yield text, Distortion(keys=[key._replace(as_text=True) for key in self._keys])

    @functools.cached_property
    def _shifts(self) -> dict[int, dict[Record, int]]:
        return {event.number: _moves(event) for event in self._events if isinstance(event.op, Shift)}

    def _named_moves(self) -> dict[str, dict[Record, int]]:
        named = {f"the move in step {number}": moves for number, moves in reversed(self._shifts.items())}
        if len(named) > 1:
            named["every move"] = {r: sum(moves.get(r, 0) for moves in self._shifts.values()) for r in self._own}
        return named

    def _wrong_turns(self) -> Iterator[tuple[str, list[Key]]]:
        ropes = list(dict.fromkeys(spec.rope for spec in self._spec.attention if spec.rope))
        for name, moves in self._named_moves().items():
            deltas = [moves.get(key.record, 0) for key in self._keys]
            if not any(deltas):
                continue
            pairs = list(zip(self._keys, deltas, strict=True))
            for factor, how in (
                (-1, "not rotated for"),
                (1, "rotated once too often for"),
                (-2, "rotated backwards for"),
            ):
                yield (
                    f"Wrong rotation: the keys of {self._who} were {how} {name}",
                    [k._replace(turn=factor * d) for k, d in pairs],
                )
            for rope in ropes if len({spec.rope for spec in self._spec.attention}) > 1 else ():
                text = f"Wrong rotation: for {name}, the keys of {self._who} were rotated at another layer's rates"
                yield text, [k._replace(turn=-d, borrowed=(d, rope)) for k, d in pairs]
            if any(rope.gain != 1 for rope in ropes):
                text = f"Wrong rotation: for {name}, the keys of {self._who} were scaled by YaRN's factor again"
                yield text, [key._replace(rescaled=True) for key in self._keys]
        totals = {sum(moves.values()) // max(len(moves), 1) for moves in self._shifts.values()} - {0}
        for turn in (*totals, *(-total for total in totals), 1, -1) if ropes else ():
            for i, key in enumerate(self._keys):
                text = f"Wrong rotation: the key at position {key.pos} of {self._who} is turned as for {key.pos + turn}"
                yield text, [*self._keys[:i], key._replace(turn=turn), *self._keys[i + 1 :]]
        for pos in sorted({0, *(pos + i for _, pos, _ in self._seen.values() for i in (0, 1))})[:32] if ropes else ():
            text = f"Wrong rotation: the new token of {self._who} is turned as for position {pos}, not {self._query}"
            yield text, [key._replace(turn=self._query - pos) for key in self._keys]

    def _extra_tokens(self) -> Iterator[tuple[str, list[Key]]]:
        strangers = [record for record in reversed(self._seen) if record not in self._own]
        groups: dict[tuple[int, int], list[Record]] = {}
        for record in strangers:
            seq, _, dropped = self._seen[record]
            groups.setdefault((seq, dropped), []).append(record)
            still = "still " if dropped else ""
            yield (
                f"Extra token: {self._who} {still}attends to {self._name(record)}",
                [*self._keys, self._intruder(record)],
            )
        for (seq, dropped), records in groups.items():
            if len(records) > 1:
                which = f"that step {dropped} removed" if dropped else f"of sequence {seq}"
                text = f"Extra tokens: {self._who} attends to the {len(records)} tokens {which}"
                yield text, [*self._keys, *map(self._intruder, records)]

    def _intruder(self, record: Record, pos: int | None = None) -> Key:
        """In view wherever it belongs, with its key as it was stored."""
        own = self._seen[record][1]
        pos = self._query if pos is None else pos
        return Key(record, pos, own - pos)

    def _missing_tokens(self) -> Iterator[tuple[str, list[Key]]]:
        keys = self._keys
        for i, key in enumerate(keys):
            yield f"Missing token: {self._who} does not attend to {self._name(key.record)}", keys[:i] + keys[i + 1 :]
        spans = [(0, stop) for stop in range(2, len(keys) + 1)] + [
            (start, len(keys)) for start in range(1, len(keys) - 1)
        ]
        for start, stop in spans:
            text = f"Missing tokens: {self._who} does not attend to positions {keys[start].pos} to {keys[stop - 1].pos}"
            yield text, keys[:start] + keys[stop:]

    def _wrong_contents(self) -> Iterator[tuple[str, list[Key]]]:
        histories = {
            (e.number, seq): s.entries for e in self._events for seq, s in enumerate(e.before.seqs) if s.entries
        }
        for (number, seq), entries in histories.items():
            if len(entries) > 1 and entries != self.past:
                text = f"Wrong contents: {self._who} attends to what sequence {seq} held before step {number}"
                yield text, [Key(record, min(pos, self._query), max(pos - self._query, 0)) for record, pos in entries]
        for i, key in enumerate(self._keys):
            if all(spec.window and not sees(spec.window, self._query, key.pos) for spec in self._spec.attention):
                continue
            for record in reversed(self._seen):
                text = f"Wrong contents: position {key.pos} of {self._who} holds the token of {self._name(record)}"
                yield text, [*self._keys[:i], self._intruder(record, key.pos), *self._keys[i + 1 :]]


def _with_window(old: Window | None, new: Window | None) -> Distortion:
    return Distortion(spec=lambda spec: replace(spec, window=new), in_layers=lambda spec: spec.window == old)


def _with_top_k(top_k: int) -> Distortion:
    return Distortion(spec=lambda spec: replace(spec, indexer=spec.indexer and replace(spec.indexer, top_k=top_k)))


def _moves(event: Event) -> dict[Record, int]:
    assert not isinstance(event.op, Decode)
    pairs = (
        pair
        for old, new in zip(event.before.seqs, event.after.seqs, strict=True)
        for pair in zip(old.entries, new.entries, strict=True)
    )
    return {old.record: new.pos - old.pos for old, new in pairs if new.pos != old.pos}
