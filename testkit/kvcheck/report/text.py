"""A case and its outcome as plain text."""

from collections.abc import Collection, Iterator

from kvcheck.cases.case import Case
from kvcheck.cases.compact import repeats
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.cases.picture import Picture
from kvcheck.findings.finding import Finding
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Entry, Report
from kvcheck.search.results import Conclusion, Doubt, Result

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


def headline(finding: Finding) -> str:
    return f"{'flaky ' * finding.flaky}{finding.failure.kind} in {describe_setup(finding.case)}"


def describe_failure(finding: Finding) -> str:
    failure, drawn = finding.failure, _drawn(finding.pictures[-1]) if finding.pictures else []
    lines = [headline(finding), *describe_steps(finding.outcome), *(f"{'':7}{line}" for line in drawn), failure.message]
    lines += [failure.explanation, *(f"    {line}" for line in failure.details.splitlines()[-_MOST_DETAILS:])]
    return "\n".join(filter(None, (*lines, describe_replays(finding))))


def describe_replays(finding: Finding) -> str:
    n_failed, n = finding.replays
    if not n:
        return "The run ended before it was shrunk and replayed."
    blame = " An earlier case may have corrupted the process." * finding.failure.flaky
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


def describe_commands(entry: Entry) -> list[str]:
    how = (
        "confirmed without kvcheck"
        if entry.confirmed
        else f"not confirmed, as {entry.doubt}"
        if entry.doubt
        else "reproducer"
    )
    return [f"{name}: {text}" for name, text in (("replay", entry.replay), (how, entry.standalone)) if text]


def describe_entry(entry: Entry) -> str:
    others = [f"also in: {', '.join(entry.archs[1:])}"] * bool(entry.archs[1:])
    return "\n".join((describe_failure(entry.finding), *others, *describe_commands(entry)))


def describe_known(report: Report) -> list[str]:
    lines = [f"known, met in {count} cases: {entry.reason}" for entry, count in report.known.items() if count]
    unmet = [entry for entry, count in report.known.items() if not count and entry.case is None]
    lines += [f"known, but not met in this run: {entry.reason}" for entry in unmet]
    lines += [
        f"{result.arch}: met more often than its rate of {entry.rate:g} allows, and no longer excused: {entry.reason}"
        for result in report.results
        for entry in result.too_common
    ]
    return lines + [f"no longer occurs, so remove it from the known findings: {entry.reason}" for entry in report.gone]


def describe_doubt(result: Result) -> str:
    """Why it has no verdict, or nothing if it has one."""
    if result.verdict is Conclusion.SKIPPED:
        return next(iter(result.unsupported))
    match None if result.findings else result.doubt:
        case Doubt.MOST_UNCHECKED:
            reason = "".join(f" ({reason})" for reason, _ in result.unsupported.most_common(1))
            skipped = f"{result.unsupported.total()} were skipped{reason}"
            return f"of {result.n_cases} cases, {skipped} and {result.n_excused} ended in a known finding"
        case Doubt.NOT_SENT:
            return f"step {', '.join(map(str, result.not_sent or ()))} was not sent"
        case Doubt.NOT_REACHED:
            return f"there were no {', '.join(state for state in result.essential if not result.reached.get(state, 1))}"
        case Doubt.NOTHING:
            return "no logits were compared" if result.tally.n_ops else "no operation was checked"
    return ""


def describe_oracle(result: Result) -> str:
    if not result.other_arithmetic:
        return "the exact oracle" if result.oracle is OracleKind.EXACT else "self-replay, which is weaker"
    settings = " or ".join(dict.fromkeys(name for names in result.other_arithmetic for name in names))
    n = result.other_arithmetic.total()
    why = "as the target's arithmetic differs" + f" with {settings}" * bool(settings)
    return f"self-replay in {n} of {result.n_cases} cases, {why}" + "; else by the exact oracle" * (n < result.n_cases)


def describe_scope(report: Report) -> list[str]:
    """What was checked, and what was not or less strictly. Architectures with the same remark share its line."""
    remarks: dict[str, list[str]] = {}
    for result in report.results:
        for remark in _remarks(result, report.untried):
            remarks.setdefault(remark, []).append(result.arch)
    lines = [f"{report.target} {report.version}" + f", seed {report.seed}" * (report.seed is not None)]
    lines += [f"{', '.join(archs)}: {remark}" for remark, archs in remarks.items()]
    lines += [f"never tried: {', '.join(report.untried)}"] * bool(report.untried)
    return lines + ["interrupted: these are the results so far"] * report.interrupted


def _remarks(result: Result, untried_anywhere: Collection[str]) -> Iterator[str]:
    yield f"judged by {describe_oracle(result)}"
    if result.verdict is Conclusion.INCONCLUSIVE:
        yield f"inconclusive: {describe_doubt(result)}"
    yield from (f"{count} cases skipped: {reason}" for reason, count in result.unsupported.items())
    if result.tally.n_near_ties:
        yield f"{result.tally.n_near_ties} rows of logits skipped: a choice of experts or keys nearly tied"
    yield from (f"{cache} is too blunt to show {', or '.join(faults)}" for cache, faults in result.blunt.items())
    if result.n_unopened < result.n_cases and (
        own := [each for each in result.untried if each not in untried_anywhere]
    ):
        yield f"never tried {', '.join(own)}"


def describe_quirks(report: Report) -> list[str]:
    how = "tried" if report.strict else "avoided (--strict tries them)"
    return [f"quirks {how}: {'; '.join(report.quirks)}"] * bool(report.quirks)
