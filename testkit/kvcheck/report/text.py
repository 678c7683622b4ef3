"""A case and its outcome as plain text."""

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Status, Tally
from kvcheck.cases.picture import Picture
from kvcheck.findings.finding import Finding
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Entry, Report

_WIDEST = 64


def worst_error(tally: Tally) -> str:
    return f"{tally.error:.1e} / {tally.tolerance:.1e}" if tally.tolerance else "-"


def describe_setup(case: Case) -> str:
    settings = {**case.model, **case.context.changed()}
    return ", ".join((case.arch, *(f"{name}={value}" for name, value in settings.items())))


def describe_steps(outcome: Outcome) -> list[str]:
    """One line a step. Of the probes, only those up to a failing one are shown."""
    lines = []
    for number, step in enumerate(outcome.steps, 1):
        if not step.probe or outcome.failure:
            remark = {Status.ACCEPTED: "", Status.FAILED: "  <- fails"}.get(
                step.status, f"  ({step.status}: {step.note})"
            )
            lines.append(f"{'probe' if step.probe else number:>5}  {step.op}{remark}")
    return lines


def describe_failure(finding: Finding) -> str:
    failure, drawn = finding.failure, _drawn(finding.pictures[-1]) if finding.pictures else []
    lines = [f"{failure.kind} in {describe_setup(finding.case)}", *describe_steps(finding.outcome)]
    return "\n".join(filter(None, (*lines, *(f"{'':7}{line}" for line in drawn), failure.message, failure.explanation)))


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


def describe_entry(entry: Entry) -> str:
    extras = {"also in": ", ".join(entry.archs[1:]), "replay": entry.replay, "without kvcheck": entry.standalone}
    lines = (f"{name}: {text}" for name, text in extras.items() if text)
    return "\n".join((describe_failure(entry.finding), *lines))


def describe_known(report: Report) -> list[str]:
    lines = [f"known, met in {count} cases: {entry.reason}" for entry, count in report.known.items() if count]
    unmet = [entry for entry, count in report.known.items() if not count and entry.case is None]
    lines += [f"known, but not met in this run: {entry.reason}" for entry in unmet]
    return lines + [f"no longer occurs, so remove it from the known findings: {entry.reason}" for entry in report.gone]


def describe_notes(report: Report) -> list[str]:
    """What was not checked, or checked less strictly."""
    lines = [f"quirk, {'tried' if report.strict else 'avoided (--strict tries it)'}: {text}" for text in report.quirks]
    for result in report.results:
        lines += [f"{result.arch}: {count} cases skipped: {reason}" for reason, count in result.unsupported.items()]
        if result.tally.n_near_ties:
            lines.append(f"{result.arch}: {result.tally.n_near_ties} rows of logits skipped: experts nearly tied")
    blunt: dict[str, list[str]] = {}
    for result in report.results:
        for cache_type, faults in result.blunt.items():
            blunt.setdefault(f"{cache_type} is too blunt to show {', or '.join(faults)}", []).append(result.arch)
    lines += [f"{', '.join(archs)}: {text}" for text, archs in blunt.items()]
    if weaker := [result.arch for result in report.results if result.oracle is not OracleKind.EXACT]:
        lines.append(f"judged by self-replay, which is weaker than the exact oracle: {', '.join(weaker)}")
    return lines + ["interrupted: these are the results so far"] * report.interrupted
