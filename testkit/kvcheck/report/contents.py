"""All that is reported about one run, whatever the medium."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.search.results import Result


@dataclass(frozen=True)
class Entry:
    """The findings of one pattern."""

    finding: Finding
    """The first."""
    archs: tuple[str, ...]
    replay: str
    standalone: str | None = None
    """The command of a program that should show the fault without kvcheck, or why there is none."""
    confirmed: bool = False
    """Whether that program was run, and showed it."""
    doubt: str = ""
    """What it did instead."""


@dataclass(frozen=True)
class Report:
    target: str
    version: str
    seed: int | None
    results: Sequence[Result]
    entries: Sequence[Entry]
    strict: bool = False
    interrupted: bool = False

    @property
    def known(self) -> dict[Known, int]:
        """The known findings that apply, with how many cases ran into each."""
        entries = dict.fromkeys(entry for result in self.results for entry in result.known)
        return {entry: sum(result.known[entry] for result in self.results) for entry in entries}

    @property
    def gone(self) -> list[Known]:
        return list(dict.fromkeys(entry for result in self.results for entry in result.gone))

    @property
    def states(self) -> list[str]:
        """Those that any of the architectures can reach."""
        widest_first = sorted((result.reached for result in self.results), key=len, reverse=True)
        return list(dict.fromkeys(state for reached in widest_first for state in reached))

    @property
    def untried(self) -> list[str]:
        """What was tried on none of the architectures."""
        return (
            [each for each in self.results[0].untried if all(each in r.untried for r in self.results)]
            if self.results
            else []
        )

    @property
    def quirks(self) -> list[str]:
        return list(dict.fromkeys(text for result in self.results for text in result.quirks))
