"""A pattern is what a failure needs in order to happen: the closest thing to its cause that shows from outside."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvcheck.cases.case import PATH_SETTINGS, Case
from kvcheck.cases.ops import OPS, Decode, Feed, Load, Op, Save, SeqRm, wants_logits
from kvcheck.cases.outcome import Failure, Kind, Outcome

LABELS = (
    *(name for name in OPS if name != "decode"),
    "shared decode",
    "damaged load",
    "seq_rm all",
    "save all",
    "load all",
)
SILENT = {Kind.WRONG_LOGITS, Kind.WRONG_BOUNDS}
"""One fault often shows as either."""


def label(op: Op) -> str:
    """An operation's name, and the forms of it that engines implement separately."""
    if isinstance(op, Load) and op.cut:
        return "damaged load"
    if isinstance(op, Decode) and any(len(feed.seqs) > 1 for feed in op.feeds):
        return "shared decode"
    return f"{op.name} all" if isinstance(op, SeqRm | Save | Load) and op.seq is None else op.name


def labels(case: Case) -> tuple[str, ...]:
    return tuple(name for name in map(label, case.ops) if name != Decode.name)


def _one_sequence_at_a_time(op: Decode) -> Iterator[Decode]:
    return (Decode((feed,), op.logits) for feed in op.feeds)


def _one_token_at_a_time(op: Decode) -> Iterator[Decode]:
    if len({seq for feed in op.feeds for seq in feed.seqs}) < sum(len(feed.seqs) for feed in op.feeds):
        yield from (single for each in _one_sequence_at_a_time(op) for single in _one_token_at_a_time(each))
        return
    for j in range(max(len(feed.tokens) for feed in op.feeds)):
        going = [(i, feed) for i, feed in enumerate(op.feeds) if j < len(feed.tokens)]
        feeds = tuple(Feed(feed.seqs, feed.tokens[j : j + 1], None if j else feed.start) for _, feed in going)
        yield Decode(feeds, "all" if any(wants_logits(op, i, j) for i, _ in going) else "none")


BATCHING: Mapping[str, Callable[[Decode], Iterator[Decode]]] = {
    "multi-sequence": _one_sequence_at_a_time,
    "multi-token": _one_token_at_a_time,
}
"""The kinds of batch that a fault can need, and how to decode the same without them."""


def unbatched(case: Case, batching: str) -> Case:
    split = BATCHING[batching]
    return replace(case, ops=tuple(new for op in case.ops for new in (split(op) if isinstance(op, Decode) else (op,))))


@dataclass(frozen=True)
class Pattern:
    kinds: frozenset[Kind]
    ops: tuple[str, ...] = ()
    """Labels that occur in this order, with anything between them. `|` separates alternatives."""
    when: Mapping[str, Any] = field(default_factory=dict)
    """Options and hyperparameters, each with its value or a list of values."""
    batching: str | None = None
    message: str = ""
    """Text that the failure's message contains. `*` stands for anything."""

    @classmethod
    def of(cls, case: Case, failure: Failure, run: Callable[[Case], Outcome]) -> "Pattern":
        """For a shrunk case. Sizes are left out: they make a fault likelier, but rarely cause it."""
        when: dict[str, Any] = {
            k: v for k, v in {**case.model, **case.context.changed()}.items() if isinstance(v, bool | str)
        }
        when = {name: value for name, value in when.items() if name not in (*PATH_SETTINGS, "poison")}
        if case.context.n_ubatch == 1:  # a switch in effect: engines have another path for one token
            when["n_ubatch"] = 1
        needed = (b for b in BATCHING if (split := unbatched(case, b)).ops != case.ops and not run(split).failure)
        loud = failure.kind in (Kind.CRASH, Kind.EXCEPTION)
        return cls(
            frozenset({failure.kind}), labels(case), when, next(needed, None), _stable(failure.message) if loud else ""
        )

    def fits(self, case: Case, failure: Failure) -> bool:
        """Whether the failure could be this one. Only a run of `avoided` tells whether it is."""
        wording = ".*".join(map(re.escape, self.message.split("*")))
        return failure.kind in self.kinds and bool(re.search(wording, failure.message, re.S)) and self.occurs_in(case)

    def occurs_in(self, case: Case) -> bool:
        settings = {**vars(getattr(case.build_model(), "hparams", case)), **case.model, **vars(case.context)}
        for name, wanted in self.when.items():
            if settings.get(name) not in (wanted if isinstance(wanted, list) else [wanted]):
                return False
        if self.batching and unbatched(case, self.batching).ops == case.ops:
            return False
        return not self.ops or bool(self._triggers(case))

    def avoided(self, case: Case) -> Case:
        """As much of the case as can be kept without this pattern. The same case, if any decode shows it."""
        if self.batching:
            return unbatched(case, self.batching)
        triggers = self._triggers(case)
        return replace(case, ops=tuple(op for i, op in enumerate(case.ops) if i not in triggers))

    def _triggers(self, case: Case) -> list[int]:
        """The steps that complete the pattern."""
        found, matched = [], 0
        for i, op in enumerate(case.ops if self.ops else ()):
            if label(op) in self.ops[matched].split("|"):
                if matched == len(self.ops) - 1:
                    found.append(i)
                else:
                    matched += 1
        return found


def _stable(message: str) -> str:
    """The start of a message, without the paths and numbers that change from one run or build to the next."""
    text = re.sub(r"\S*[/\\]\S+|0x[0-9a-f]+|(?<![a-zA-Z_\d])\d[\d., ]*", "*", message.splitlines()[0])[:120]
    return re.sub(r"\s*\*[\s*]*", "*", text).strip("*")
