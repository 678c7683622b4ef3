"""All that is reported about one run, whatever the medium."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcheck.cases.files import format_case
from kvcheck.cases.outcome import Occasion
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.known import Known
from kvcheck.search.results import MANY_ROWS, OTHERS, Doubt, Result, Verdict, grouped


def key_of(finding: Finding) -> str:
    return format_case(finding.case)


@dataclass(frozen=True)
class Commands:
    """Those that show a finding whose folder has been written."""

    replay: str = ""
    standalone: str | None = None
    """The command of a program that should show the fault without kvcheck, or why there is none."""
    confirmed: bool = False
    """Whether that program was run, and showed it."""
    doubt: str = ""
    """What it did instead."""
    issue: str = ""
    """The path of the text to hand to a maintainer."""


@dataclass(frozen=True)
class Fault:
    """The findings of one pattern. The first stands for all."""

    findings: Sequence[Finding]
    commands: Commands = Commands()

    @property
    def finding(self) -> Finding:
        return self.findings[0]

    @property
    def rows(self) -> list[str]:
        return [finding.row for finding in self.findings]

    @property
    def places(self) -> list[str]:
        """The rows, with an architecture in place of the row of the `OTHERS`."""
        return [*dict.fromkeys(each.case.arch if each.row == OTHERS else each.row for each in self.findings)]


@dataclass(frozen=True)
class Report:
    target: str
    version: str
    seed: int | None
    results: Sequence[Result]
    filed: Mapping[str, Commands] = field(default_factory=dict)
    """By `key_of` their findings."""
    strict: bool = False
    interrupted: bool = False
    baseline: str | None = None
    """Its version."""
    shard: tuple[int, int] | None = None
    settings: Mapping[str, Any] | None = None
    """What decides which cases a run draws and how they are judged, but for its seed and shard."""
    sources: Mapping[str, list[int]] = field(default_factory=dict)
    """Only in the file that `--resume` reads: the engine's files, with their sizes and times."""

    @property
    def subject(self) -> str:
        engine = f"{self.target} {self.version}"
        return f"{engine} against {self.baseline}" if self.baseline else engine

    @property
    def checks(self) -> Counter[Occasion]:
        return sum((result.checks for result in self.results), Counter())

    @property
    def faults(self) -> list[Fault]:
        """Those that fail the run."""
        faults = []
        for group in grouped(finding for result in self.results for finding in result.findings):
            first = next((each for each in group if key_of(each) in self.filed), group[0])
            group.sort(key=lambda each: each is not first)
            faults.append(Fault(group, self.filed.get(key_of(first), Commands())))
        return faults

    @property
    def comparison(self) -> dict[str, list[Fault]]:
        """What else a run with a baseline has found."""
        old = [*map(Fault, grouped(finding for result in self.results for finding in result.old))]
        return {
            "fixed": [*map(Fault, grouped(finding for result in self.results for finding in result.fixed))],
            **{str(how): [e for e in old if e.finding.standing is how] for how in (Standing.OLD, Standing.UNCLEAR)},
        }

    @property
    def verdict(self) -> Verdict:
        """The gravest of its results'."""
        verdicts = {
            result.verdict for result in self.results if result.name != OTHERS or result.findings or result.doubt
        }
        ranks = (Verdict.FAILED, Verdict.INCONCLUSIVE, Verdict.PASSED)
        return next((each for each in ranks if each in verdicts), Verdict.SKIPPED)

    @property
    def searched(self) -> list[Result]:
        return [result for result in self.results if result.name != OTHERS]

    @property
    def is_cut_short(self) -> bool:
        """Whether it was interrupted, or its time ended before the catalogue and the short cases did."""
        unfinished = (each.is_cut_short or each.doubt is Doubt.NOT_BEGUN for each in self.results if not each.findings)
        return self.interrupted or any(unfinished)

    @property
    def is_wide(self) -> bool:
        """Whether it has too many rows for each to be described."""
        return len(self.results) > MANY_ROWS

    @property
    def row_heading(self) -> str:
        if all(result.name == result.arch for result in self.results):
            return "architecture"
        return "case" if self.seed is None else "model"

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
        lists = [result.untried for result in self.results if result.memory]
        return [each for each in lists[0] if all(each in other for other in lists)] if lists else []

    @property
    def quirks(self) -> list[str]:
        return list(dict.fromkeys(text for result in self.results for text in result.quirks))
