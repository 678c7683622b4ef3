"""What a search has checked and found."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvcheck.cases.outcome import Tally
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import SILENT
from kvcheck.oracle.choice import OracleKind


class Conclusion(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass
class Result:
    """Of the search on one architecture. It is filled in as the search goes, so an interrupt loses nothing."""

    arch: str
    memory: str
    oracle: OracleKind
    reached: dict[str, int]
    """How many cases reached each state that this memory can be in."""
    quirks: tuple[str, ...] = ()
    """The target's, which only a strict search tries."""
    n_cases: int = 0
    seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)
    """The worst error is that of the cases which passed."""
    findings: list[Finding] = field(default_factory=list)
    known: Counter[Known] = field(default_factory=Counter)
    """The known findings that apply, and how many cases ran into each."""
    gone: list[Known] = field(default_factory=list)
    """The known findings whose own case now passes."""
    blunt: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By cache type: the smallest faults whose typical effect is under its tolerance. See `measure_bluntness`."""
    unsupported: Counter[str] = field(default_factory=Counter)
    """The cases that the target could not run, by reason."""

    @property
    def verdict(self) -> Conclusion:
        return Conclusion.FAILED if self.findings else Conclusion.PASSED if self.tally.n_decodes else Conclusion.SKIPPED


def grouped(results: Sequence[Result]) -> list[list[Finding]]:
    """The findings of all architectures, with those of one pattern together."""
    groups: dict[str, list[Finding]] = {}
    for finding in (finding for result in results for finding in result.findings):
        kinds = finding.pattern.kinds
        shape = dataclasses.replace(finding.pattern, kinds=frozenset() if kinds <= SILENT else kinds)
        groups.setdefault(repr(shape), []).append(finding)
    return list(groups.values())
