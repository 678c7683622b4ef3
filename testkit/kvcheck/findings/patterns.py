"""A pattern is what a failure needs in order to happen: the closest thing to its cause that shows from outside."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvcheck.cases.batching import unbatched
from kvcheck.cases.case import PATH_SETTINGS, Case
from kvcheck.cases.operation import Batching
from kvcheck.cases.outcome import Cause, Failure, Kind, Outcome


def are_silent(kinds: Iterable[Kind]) -> bool:
    """One fault often shows as any of such kinds."""
    return all(kind.is_silent for kind in kinds)


def labels(case: Case) -> tuple[str, ...]:
    return tuple(label for op in case.ops if (label := op.label()))


@dataclass(frozen=True)
class Pattern:
    kinds: frozenset[Kind]
    ops: tuple[str, ...] = ()
    """Labels that occur in this order, with anything between them. `|` separates alternatives."""
    when: Mapping[str, Any] = field(default_factory=dict)
    """Options, hyperparameters and the kind of `memory`: a value, a list, a bound (">256"), or `*` for any but null."""
    batching: Batching | None = None
    message: str = ""
    """Text that the failure's message contains. `*` stands for anything."""
    reached: frozenset[str] = frozenset()
    """States that the memory has been in by then."""
    causes: frozenset[Cause] = frozenset()
    """The explanations that wrong logits may have, once their case is shrunk. Empty for any."""
    flaky: bool = False
    """Whether it is only of failures that do not come again."""

    @classmethod
    def of(cls, case: Case, outcome: Outcome, run: Callable[[Case], Outcome]) -> "Pattern":
        """For a shrunk case. Sizes are left out: they make a fault likelier, but rarely cause it."""
        failure = outcome.failure
        assert failure is not None
        kinds = frozenset({failure.kind})
        message = stable_words(failure)
        if failure.flaky:  # the cause may lie in another case
            return cls(kinds, message=message, flaky=True)
        when: dict[str, Any] = {
            k: v for k, v in {**case.model, **case.context.changed()}.items() if isinstance(v, bool | str)
        }
        when = {name: value for name, value in when.items() if name not in (*PATH_SETTINGS, "poison")}
        if case.context.changed().get("n_ubatch") == 1:  # a switch in effect: engines have another path for one token
            when["n_ubatch"] = 1
        if "max_kv_size" in case.context.changed():
            when["max_kv_size"] = "*"
        needed = (b for b in Batching if (split := unbatched(case, b)).ops != case.ops and not run(split).failure)
        causes = frozenset(filter(None, [failure.cause]))
        return cls(kinds, labels(case), when, next(needed, None), message, outcome.reached, causes)

    def widened(self, other: "Pattern") -> "Pattern":
        """To take in the forms that the other shows in."""
        causes = self.causes | other.causes
        return replace(self, kinds=self.kinds | other.kinds, reached=self.reached & other.reached, causes=causes)

    def fits(self, case: Case, outcome: Outcome) -> bool:
        """Whether the failure could be this one. Only a run of `avoided` tells whether it is."""
        failure, wording = outcome.failure, ".*".join(map(re.escape, self.message.split("*")))
        return (
            failure is not None
            and failure.kind in self.kinds
            and (failure.flaky or not self.flaky)
            and (failure.cause is None or not self.causes or failure.cause in self.causes)
            and (failure.kind.is_fatal or self.reached <= outcome.reached)
            and bool(re.search(wording, failure.message, re.S))
            and self.occurs_in(replace(case, ops=case.ops[: len(outcome.steps)]))  # later steps cannot be the cause
        )

    def occurs_in(self, case: Case) -> bool:
        model = case.build_model()
        settings = {**vars(getattr(model, "hparams", case)), **case.model, **vars(case.context)}
        settings["memory"] = model.memory_spec.kind
        if not all(_holds(settings.get(name), wanted) for name, wanted in self.when.items()):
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
            if op.answers_to().intersection(self.ops[matched].split("|")):
                if matched == len(self.ops) - 1:
                    found.append(i)
                else:
                    matched += 1
        return found


def lower_bound(wanted: Any) -> int | None:
    match = re.fullmatch(r"\s*>\s*(\d{1,10})\s*", wanted) if isinstance(wanted, str) else None
    return int(match[1]) if match else None


def _holds(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return any(_holds(value, each) for each in wanted)
    if (bound := lower_bound(wanted)) is not None:
        return type(value) is int and value > bound
    return value is not None if wanted == "*" else bool(lowered(value) == lowered(wanted))


def lowered(value: Any) -> Any:
    if isinstance(value, list):
        return [lowered(item) for item in value]
    return value.lower() if isinstance(value, str) else value


def stable_words(failure: Failure) -> str:
    """The start of its gist, without the paths and numbers that change from one run or build to the next."""
    line = next(iter(failure.kind.gist(failure).splitlines()), "")
    text = re.sub(r"\S*[/\\]\S+|0x[0-9a-f]+|(?<![a-zA-Z_\d])\d[\d., ]*", "*", line)[:120]
    return re.sub(r"\s*\*[\s*]*", "*", text).strip("*")
