"""A case and its outcome as plain text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kvcheck.cases.case import Case
from kvcheck.cases.compact import repeats
from kvcheck.cases.outcome import Occasion, Outcome, Status
from kvcheck.cases.picture import Picture
from kvcheck.checks.logits import NEAR_TIE
from kvcheck.findings.finding import Finding
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Commands, Fault, Report
from kvcheck.search.results import Doubt, Fate, Result, Verdict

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
    return f"{_how(finding)} in {describe_setup(finding.case)}"


def _how(finding: Finding) -> str:
    return f"flaky {finding.failure.kind}" if finding.flaky else str(finding.failure.kind)


def title(finding: Finding) -> str:
    """What a fault needs, whatever the architecture."""
    pattern, words = finding.pattern, _how(finding)
    if pattern.ops:
        words += f" after {', '.join(dict.fromkeys(pattern.ops))}"
    if pattern.batching:
        words += f" in {pattern.batching} work"
    needs = ", ".join(f"{key}={value}" for key, value in pattern.when.items())
    return f"{words}, with {needs}" if needs else words


def listed(names: Sequence[str], most: int = 8) -> str:
    return (
        ", ".join(names) if len(names) <= most else f"{', '.join(names[: most - 2])} and {len(names) - most + 2} more"
    )


def drawn_steps(finding: Finding) -> list[str]:
    """The steps, and what the memory should hold after the last."""
    drawn = _drawn(finding.pictures[-1]) if finding.pictures else []
    return [*describe_steps(finding.outcome), *(f"{'':7}{line}" for line in drawn)]


def describe_baseline(finding: Finding, version: str | None) -> str:
    if (other := finding.in_baseline) is None:
        return ""
    if other.failure:
        return f"The baseline, {version}, fails in another way: {other.failure.message}"
    return f"The baseline, {version}, " + (f"cannot run it: {other.unsupported}" if other.unsupported else "passes.")


def describe_failure(finding: Finding) -> str:
    failure = finding.failure
    lines = [headline(finding), *drawn_steps(finding), failure.message]
    lines += [failure.explanation, *(f"    {line}" for line in failure.details.splitlines()[-_MOST_DETAILS:])]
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
    rows = fault.rows[1:] if fault.finding.row == fault.finding.case.arch else fault.rows
    where = f"{'also in' if rows != fault.rows else 'in'}: {listed(rows)}" if rows else ""
    lines = (describe_failure(fault.finding), describe_baseline(fault.finding, report.baseline), where)
    return "\n".join(filter(None, (*lines, *describe_commands(fault.commands))))


def describe_comparison(report: Report) -> Iterator[str]:
    """A line for each fault that is not new."""
    for name, faults in report.comparison.items():
        for fault in faults:
            line = f"{name}: {title(fault.finding)}, in {listed(fault.rows)}"
            words = fault.finding.pattern.message.rpartition(": ")[2].replace("*", "…")
            yield f"{line} ({words})" if words else line


def describe_verdict(report: Report) -> str:
    """The whole run in one line."""
    verdicts, n = Counter(result.verdict for result in report.results), len(report.faults)
    rows = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict if verdicts[verdict])
    counts = [f"{n} new", *(f"{len(e)} {name}" for name, e in report.comparison.items() if e or name != "unclear")]
    found = (
        f"{', '.join(counts)} against {report.baseline}"
        if report.baseline
        else f"{n} {'finding' if n == 1 else 'findings'}"
    )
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
    lines += [*describe_comparison(report), *describe_known(report), *describe_scope(report)]
    if result.verdict is Verdict.PASSED:
        lines += [f"passed: {result.tally.n_ops} operations with the probes; error / tolerance {worst_error(result)}"]
    return "\n".join(filter(None, lines))


def describe_known(report: Report) -> list[str]:
    lines = [f"known, met in {count} cases: {entry.reason}" for entry, count in report.known.items() if count]
    unmet = [entry for entry, count in report.known.items() if not count and entry.case is None]
    lines += [f"known, but not met in this run: {entry.reason}" for entry in unmet]
    lines += [
        f"{result.name}: met more often than its rate of {entry.rate:g} allows, and no longer excused: {entry.reason}"
        for result in report.results
        for entry in result.too_common
    ]
    return lines + [f"no longer occurs, so remove it from the known findings: {entry.reason}" for entry in report.gone]


def describe_doubt(result: Result) -> str:
    """Why it has no verdict, or nothing if it has one."""
    if result.verdict is Verdict.SKIPPED:
        return next(iter(result.unsupported))
    match None if result.findings else result.doubt:
        case Doubt.TROUBLE:
            return result.trouble
        case Doubt.UNCLEAR:
            return "a failure comes too rarely to say whether the baseline has it"
        case Doubt.ABANDONED:
            call = min(result.abandoned.keys() & result.untried)
            return f"the target gave up every case at its first {call}. If it lacks that, leave it out of its ops"
        case Doubt.STALLS:
            return f"{result.n_stalls} cases got no answer in time, and none of them twice. Raise --timeout"
        case Doubt.UNJUDGED:
            return _unjudged(result, *result.lapses[0])
        case Doubt.TOO_WIDE:
            entry = max(result.too_wide, key=result.known.__getitem__)
            return f"known finding {entry.number} would excuse another fault too, so narrow it: {entry.reason}"
        case Doubt.CONTROL_PASSED:
            control = result.controls_that_were(Fate.PASSED)[0]
            return f"a control passed, so this run cannot see {control}. See that the logits come from the cache"
        case Doubt.NONE_CAUGHT:
            if result.controls_that_were(Fate.BLUNT):
                return "no control was caught, as rounding hides them all. Try --set cache_type=f32"
            if result.controls_that_were(Fate.HIDDEN) or result.controls_that_were(Fate.OLD):
                return "no control was caught, as a known or old fault hides them all. That one has to be fixed first"
            return "no control could be run in these cases. Try more --examples"
        case Doubt.MOST_UNCHECKED:
            reason = "".join(f" ({reason})" for reason, _ in result.unsupported.most_common(1))
            skipped = f"{result.unsupported.total()} were skipped{reason}"
            excuse = "a known finding or an old one" if result.old else "a known finding"
            return f"of {result.n_cases} cases, {skipped} and {result.n_excused} ended in {excuse}"
        case Doubt.NOT_SENT:
            return f"step {', '.join(map(str, result.not_sent or ()))} was not sent"
        case Doubt.NOT_REACHED:
            states = ", ".join(state for state in result.essential if not result.reached.get(state, 1))
            return f"there were no {states} that could be judged"
        case Doubt.NOTHING:
            return "no logits were compared" if result.tally.n_ops else "no operation was checked"
    return ""


def _unjudged(result: Result, check: str, why: str = "") -> str:
    counts = Counter({each.obstacle: n for each, n in result.checks.items() if each.check == check})
    total, judged = counts.total(), counts.pop("", 0)
    return f"the check of {check} judged {judged:,} of {total:,}, as {why or counts.most_common(1)[0][0]}"


def describe_oracle(result: Result) -> str:
    if result.oracle is OracleKind.WORKER:
        return "a stand-in for the worker. Kernels and the model runner were not tested: --target openai tests those"
    if not result.other_arithmetic:
        return "the exact oracle" if result.oracle is OracleKind.EXACT else "self-replay, which is weaker"
    settings = " or ".join(dict.fromkeys(name for names in result.other_arithmetic for name in names))
    n = result.other_arithmetic.total()
    words = f"self-replay in {n} of {result.n_cases} cases, as the target's arithmetic differs"
    if settings:
        words += f" with {settings}"
    return f"{words}; else by the exact oracle" if n < result.n_cases else words


def describe_scope(report: Report) -> Iterator[str]:
    """What was checked, and what was not or less strictly. Architectures with the same remark share its line."""
    remarks: dict[str, list[str]] = {}
    for result in report.results:
        for remark in _remarks(result, report):
            remarks.setdefault(remark, []).append(result.name)
    yield report.subject if report.seed is None else f"{report.subject}, seed {report.seed}"
    yield from (f"{listed(archs)}: {remark}" for remark, archs in remarks.items())
    if report.untried:
        yield f"never tried: {', '.join(report.untried)}"
    if report.interrupted:
        yield "interrupted: these are the results so far"


def _remarks(result: Result, report: Report) -> Iterator[str]:
    if result.verdict in (Verdict.INCONCLUSIVE, Verdict.SKIPPED) or result.trouble:
        why = result.trouble or describe_doubt(result)
        yield f"{'cut short' if result.findings else result.verdict}: {why}"
    if result.n_unopened == result.n_cases:
        return
    yield f"judged by {describe_oracle(result)}"
    yield from (f"{count} cases skipped: {reason}" for reason, count in result.unsupported.items())
    if result.tally.n_near_ties:
        yield f"{result.tally.n_near_ties} rows of logits skipped: {NEAR_TIE}"
    yield from (f"{cache} is too blunt to show {', or '.join(faults)}" for cache, faults in result.blunt.items())
    hidden = result.controls_that_were(Fate.HIDDEN) + result.controls_that_were(Fate.OLD)
    if hidden := [control for control in hidden if control not in result.controls_that_were(Fate.CAUGHT)]:
        yield f"a fault that is there already would hide {', or '.join(dict.fromkeys(hidden))}"
    obstacles = {each.obstacle for each in +result.checks if each.check == "logits"}
    if obstacles - {"", NEAR_TIE} and not result.lapses:
        yield _unjudged(result, "logits")
    if not result.checks[Occasion("window")]:
        yield from (f"the window was not checked: {each.obstacle}" for each in +result.checks if each.check == "window")
    for name, length in result.thresholds.items() if result.not_sent is None else ():
        if result.tally.extremes.length <= length:
            yield f"{name} never acted, and so was not checked: no sequence had more than {length:,} tokens"
    if result.n_stalls:
        yield f"{result.n_stalls} of the cases stalled once, and ended when run again"
    own = [] if report.is_wide else [each for each in result.untried if each not in report.untried]
    if own and result.not_sent is None:
        yield f"never tried {', '.join(own)}"


def describe_quirks(report: Report) -> list[str]:
    how = "tried" if report.strict else "avoided (--strict tries them)"
    return [f"quirks {how}: {'; '.join(report.quirks)}"] if report.quirks else []
