"""A case and its outcome as plain text."""

from collections import Counter
from collections.abc import Iterator

from kvcheck.cases.case import Case
from kvcheck.cases.compact import repeats
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.cases.picture import Picture
from kvcheck.checks.hits import LOST_HIT
from kvcheck.findings.finding import Finding
from kvcheck.report.contents import Commands, Fault, Report
from kvcheck.report.devices import describe_device, describe_run
from kvcheck.report.scope import describe_known
from kvcheck.report.wording import counted, in_words, sentence
from kvcheck.search.results import Result, Verdict

_COMPARED = {"fixed": "Fixed", "old": "Also in the baseline", "unclear": "Perhaps in the baseline"}
_WIDEST = 64
_MOST_DETAILS = 24
"""Lines of a traceback or of stderr. The finding's folder has them all."""


def worst_error(result: Result) -> str:
    """Over its tolerance. For a result that failed, the failure."""
    if result.findings:
        failure = result.findings[0].failure
        return str(failure.kind) if failure.error is None else f"{failure.error:.1e} / {failure.allowed:.1e}"
    tally = result.tally
    return f"{tally.error:.1e} / {tally.tolerance:.1e}" if tally.tolerance else "-"


def describe_setup(case: Case) -> str:
    settings = {**case.model, **case.context.changed()}
    return ", ".join((case.arch, *(f"{name}={value}" for name, value in settings.items())))


def describe_steps(outcome: Outcome) -> list[str]:
    """One line a step. Of the probes, only those up to a failing one are shown."""
    lines, number = [], 1
    for block, times in repeats([step for step in outcome.steps if not step.probe or outcome.failure]):
        for i, step in enumerate(block, number):
            remarks = {Status.ACCEPTED: "", Status.FAILED: "  <- fails"}
            remark = remarks.get(step.status, f"  ({step.status}: {step.note})")
            lines.append(f"{'probe' if step.probe else i:>5}  {step.op}{remark}")
        if times > 1:
            lines.append(f"{'':7}... from step {number}, {times} times in all")
        number += len(block) * times
    return lines


def drawn_steps(finding: Finding) -> list[str]:
    """The steps, and what the memory should hold after the last."""
    drawn = _drawn(finding.pictures[-1]) if finding.pictures else []
    return [*describe_steps(finding.outcome), *(f"{'':7}{line}" for line in drawn)]


def describe_baseline(finding: Finding, version: str | None) -> str:
    if (other := finding.in_baseline) is None:
        return ""
    if finding.rates:
        n_new, n_old, n_runs = finding.rates
        return f"Of {n_runs} runs on each, {n_new} failed here, and {n_old} in the baseline, {version}."
    if other.failure:
        return f"The baseline, {version}, fails in another way: {other.failure.message}"
    if other.unsupported:
        return f"The baseline, {version}, cannot run it, so this is no regression: {other.unsupported}"
    return f"The baseline, {version}, passes."


def describe_citation(finding: Finding) -> str:
    if (fault := finding.catalogued) is None:
        return ""
    return f"The catalogue has it as {fault.name}: {fault.title}. {fault.cause}"


def describe_failure(finding: Finding) -> str:
    failure = finding.failure
    kind = f"flaky {failure.kind}" if finding.flaky else failure.kind
    lines = [
        sentence(finding),
        f"{kind.capitalize()} on {describe_setup(finding.case)}:",
        *drawn_steps(finding),
        failure.message,
    ]
    lines += [failure.explanation, describe_device(finding), describe_citation(finding)]
    lines += [*(f"    {line}" for line in failure.details.splitlines()[-_MOST_DETAILS:])]
    return "\n".join(filter(None, (*lines, describe_replays(finding))))


def describe_replays(finding: Finding) -> str:
    n_failed, n = finding.replays
    if not n:
        return "The run ended before it was shrunk and replayed."
    blame = " An earlier case may have corrupted the process." if finding.failure.flaky else ""
    return f"It failed in {n_failed} of {n} replays.{blame}"


def _drawn(picture: Picture) -> list[str]:
    """A line for each lane, under a ruler. Of a long one, only the end."""
    end = max((pos + 1 for lane in picture.values() for pos in lane), default=0)
    shown = range(-(-max(end - _WIDEST, 0) // 5) * 5, end)
    lines = {"position": "".join(f"{pos:<5}" for pos in shown[::5]).rstrip()}
    lines |= {
        name: "".join(lane[pos].letter if pos in lane else "." for pos in shown) for name, lane in picture.items()
    }
    odd = {mark.letter: mark.meaning for lane in picture.values() for mark in lane.values() if mark.letter != "#"}
    if odd:
        lines[""] = f"({'   '.join(f'{letter} {meaning}' for letter, meaning in odd.items())})"
    return [f"{name:<8} {line}" for name, line in lines.items()] if end else []


def describe_commands(commands: Commands) -> list[str]:
    how = f"not confirmed, as {commands.doubt}" if commands.doubt else "reproducer"
    how = "confirmed without kvcheck" if commands.confirmed else how
    named = ("replay", commands.replay), (how, commands.standalone), ("issue text", commands.issue)
    return [f"{name}: {text}" for name, text in named if text]


def describe_fault(fault: Fault, report: Report) -> str:
    others = [place for place in fault.places if place != fault.finding.case.arch]
    where = f"{'also in' if others != fault.places else 'in'}: {in_words(others)}" if others else ""
    lines = (describe_failure(fault.finding), describe_baseline(fault.finding, report.baseline), where)
    return "\n".join(filter(None, (*lines, *describe_commands(fault.commands))))


def describe_comparison(report: Report) -> Iterator[str]:
    """A line for each fault that is not new."""
    for name, faults in report.comparison.items():
        for fault in faults:
            yield f"{heading_of(name, fault.finding)}, on {in_words(fault.places)}: {describe_in_a_line(fault.finding)}"


def heading_of(comparison: str, finding: Finding) -> str:
    return "A gain in reuse" if comparison == "fixed" and finding.failure.kind is LOST_HIT else _COMPARED[comparison]


def describe_in_a_line(finding: Finding) -> str:
    words = [sentence(finding)]
    if finding.catalogued:
        words = [f"{finding.catalogued.title} ({finding.catalogued.name})."]
    elif finding.failure.kind is LOST_HIT:
        words.append(finding.failure.explanation)
    elif message := finding.pattern.message.rpartition(": ")[2].replace("*", "…"):
        words.append(f"({message})")
    if finding.carried_to:
        words.append(f"Both builds fail so on {finding.carried_to}.")
    return " ".join(words)


def describe_verdict(report: Report) -> str:
    """The whole run in one line."""
    verdicts, n = Counter(result.verdict for result in report.searched), len(report.faults)
    rows = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict if verdicts[verdict])
    counts = [f"{n} new", *(f"{len(e)} {name}" for name, e in report.comparison.items() if e or name != "unclear")]
    found = f"{', '.join(counts)} against {report.baseline}" if report.baseline else counted(n, "finding")
    if not n and report.verdict is Verdict.INCONCLUSIVE and not verdicts[Verdict.INCONCLUSIVE]:
        rows += "; the catalogue was not finished"
    is_open = report.interrupted and not n
    return f"{'interrupted' if is_open else report.verdict}: {found}; {report.row_heading}s: {rows}"


def table_of(report: Report) -> list[tuple[str, ...]]:
    """A heading, and a row for each result."""
    faults = list(enumerate(report.faults, 1))
    rows: list[tuple[str, ...]] = [
        (report.row_heading, "memory", "operations checked", "worst error / tolerance", "verdict", "findings")
    ]
    for result in report.results:
        found = ", ".join(str(number) for number, fault in faults if result.name in fault.rows)
        notes = (
            found,
            *(f"{len(each)} {name}" for name, each in (("fixed", result.fixed), ("old", result.old)) if each),
        )
        cells = (result.name, result.memory or "-", f"{result.tally.n_ops:,}", worst_error(result), result.verdict)
        rows.append((*cells, "; ".join(filter(None, notes))))
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def describe_replay(report: Report, case: Case, outcome: Outcome) -> str:
    """Of a single case, as it was given."""
    [result], lines = report.results, [describe_fault(fault, report) for fault in report.faults]
    if not lines:
        lines = [describe_setup(case), *describe_steps(outcome), outcome.failure.message if outcome.failure else ""]
    lines += [*describe_comparison(report), *describe_known(report), *describe_run(report)]
    own = [each for each in outcome.served if each.is_plain]
    lines += [f"reused: {', '.join(f'{each.reused} of {each.n_prompt} by {each.id}' for each in own)}"] if own else []
    if result.verdict is Verdict.PASSED:
        lines += [f"passed: {result.tally.n_ops} operations with the probes; error / tolerance {worst_error(result)}"]
    return "\n".join(filter(None, lines))
