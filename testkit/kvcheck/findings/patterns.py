"""A pattern is what a failure needs in order to happen: the closest thing to its cause that shows from outside."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvcheck.cases.case import PATH_SETTINGS, Case
from kvcheck.cases.operation import Batching
from kvcheck.cases.outcome import Failure, Kind, Outcome
from kvcheck.cases.requests import in_turn

SILENT = {Kind.WRONG_LOGITS, Kind.WRONG_BOUNDS}
"""One fault often shows as either."""


def labels(case: Case) -> tuple[str, ...]:
    return tuple(label for op in case.ops if (label := op.label()))


def unbatched(case: Case, batching: Batching) -> Case:
    if batching is Batching.CONCURRENT:
        return replace(case, ops=in_turn(case.ops))
    return replace(case, ops=tuple(new for op in case.ops for new in op.unbatched(batching)))


@dataclass(frozen=True)
class Pattern:
    kinds: frozenset[Kind]
    ops: tuple[str, ...] = ()
    """Labels that occur in this order, with anything between them. `|` separates alternatives."""
    when: Mapping[str, Any] = field(default_factory=dict)
    """Options and hyperparameters, each with its value or a list of values."""
    batching: Batching | None = None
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
        needed = (b for b in Batching if (split := unbatched(case, b)).ops != case.ops and not run(split).failure)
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
            if op.label() in self.ops[matched].split("|"):
                if matched == len(self.ops) - 1:
                    found.append(i)
                else:
                    matched += 1
        return found


def _stable(message: str) -> str:
    """The start of a message, without the paths and numbers that change from one run or build to the next."""
    text = re.sub(r"\S*[/\\]\S+|0x[0-9a-f]+|(?<![a-zA-Z_\d])\d[\d., ]*", "*", message.splitlines()[0])[:120]
    return re.sub(r"\s*\*[\s*]*", "*", text).strip("*")
