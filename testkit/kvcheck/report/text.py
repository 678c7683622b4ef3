"""A case and its outcome as plain text."""

import re

from kvcheck.cases.case import Case
from kvcheck.cases.ops import Decode, Op
from kvcheck.cases.outcome import Outcome, Status, Tally
from kvcheck.report.picture import LEGEND, histories, picture
from kvcheck.report.run import Entry, Report


def describe_op(op: Op) -> str:
    if not isinstance(op, Decode):
        shown = {name: value for name, value in vars(op).items() if value is not None or name == "seq"}
        fields = [
            f"{name}={'all' if value is None else value}" for name, value in shown.items() if value or name != "cut"
        ]
        return " ".join((op.name, *fields))
    feeds = []
    for feed in op.feeds:
        tokens = list(feed.tokens) if len(feed.tokens) <= 6 else f"{len(feed.tokens)} tokens"
        feeds.append(f"seq={','.join(map(str, feed.seqs))} {tokens}" + f" from {feed.start}" * (feed.start is not None))
    return "decode " + "; ".join(feeds) + " interleaved" * op.interleave + f" logits={op.logits}" * (op.logits != "all")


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
            lines.append(f"{'probe' if step.probe else number:>5}  {describe_op(step.op)}{remark}")
    return lines


def describe_failure(case: Case, outcome: Outcome) -> str:
    failure = outcome.failure
    assert failure is not None
    states = list(histories(case, outcome))
    drawn = [f"{'':7}{line}" for line in picture(states[-1])] if states else []
    if any(re.search(r"[~\d]", line[16:]) for line in drawn[1:]):
        drawn.append(f"{'':16}({LEGEND})")
    lines = [f"{failure.kind} in {describe_setup(case)}", *describe_steps(outcome), *drawn, failure.message]
    return "\n".join(lines + [failure.explanation] * bool(failure.explanation))


def describe_entry(entry: Entry) -> str:
    extras = {"also in": ", ".join(entry.archs[1:]), "replay": entry.replay, "without kvcheck": entry.standalone}
    lines = (f"{name}: {text}" for name, text in extras.items() if text)
    return "\n".join((describe_failure(entry.finding.case, entry.finding.outcome), *lines))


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
    if weaker := [result.arch for result in report.results if result.oracle != "exact"]:
        lines.append(f"judged by self-replay, which is weaker than the exact oracle: {', '.join(weaker)}")
    return lines + ["interrupted: these are the results so far"] * report.interrupted
