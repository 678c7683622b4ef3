"""Findings, and telling a new one from one that has been seen."""

from dataclasses import dataclass, replace

from kvcheck.cases.case import Case
from kvcheck.cases.ops import Decode, Load, Op, Save, SeqRm
from kvcheck.fuzz.outcome import Failure, Kind, Outcome


def label(op: Op) -> str:
    """An operation's name, and the forms of it that engines implement separately."""
    if isinstance(op, Load) and op.cut:
        return "damaged load"
    if isinstance(op, Decode) and any(len(feed.seqs) > 1 for feed in op.feeds):
        return "shared decode"
    return f"{op.name} all" if isinstance(op, SeqRm | Save | Load) and op.seq is None else op.name


@dataclass(frozen=True)
class Pattern:
    """What is left of a failure once it is shrunk: the closest thing to its cause that can be seen from outside."""

    kind: Kind
    ops: tuple[str, ...]
    """The labels of the operations, in order, without the plain decodes."""
    switches: frozenset[tuple[str, bool | str]]
    """The options and hyperparameters that it needs, apart from sizes."""

    @classmethod
    def of(cls, case: Case, kind: Kind) -> "Pattern":
        settings = {**case.model, **case.context.changed()}
        switches = frozenset((name, value) for name, value in settings.items() if isinstance(value, bool | str))
        return cls(kind, tuple(name for name in map(label, case.ops) if name != Decode.name), switches)

    def triggers(self, case: Case) -> list[int] | None:
        """The steps of `case` that complete this pattern. None if it does not occur."""
        if not self.switches <= Pattern.of(case, self.kind).switches:
            return None
        found, matched = [], 0
        for i, name in enumerate(map(label, case.ops) if self.ops else ()):
            if name == self.ops[matched]:
                if matched == len(self.ops) - 1:
                    found.append(i)
                else:
                    matched += 1
        return found if found or not self.ops else None

    def avoided(self, case: Case) -> Case:
        triggers = self.triggers(case) or ()
        return replace(case, ops=tuple(op for i, op in enumerate(case.ops) if i not in triggers))


@dataclass(frozen=True)
class Finding:
    case: Case
    """Shrunk."""
    outcome: Outcome
    n_ops_before: int = 0
    """How many operations the search had checked when it first failed."""

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure is not None
        return self.outcome.failure

    @property
    def pattern(self) -> Pattern:
        return Pattern.of(self.case, self.failure.kind)
