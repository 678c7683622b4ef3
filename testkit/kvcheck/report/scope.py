"""What a run has checked, what it has not, and why it has no verdict."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvcheck.cases.outcome import Occasion
from kvcheck.checks.logits import NEAR_TIE
from kvcheck.findings.finding import Standing
from kvcheck.oracle.choice import OracleKind
from kvcheck.report.contents import Report
from kvcheck.report.wording import counted, in_words
from kvcheck.search.results import Doubt, Fate, Result, Sighting, Verdict

CUT_SHORT = "The run was cut short. These are the results so far."
_SIGHTINGS = {
    Sighting.FAILS: "still there",
    Sighting.KNOWN: "still there and known",
    Sighting.OLD: "also in the baseline",
    Sighting.PASSES: "not there",
    Sighting.CANNOT_RUN: "that cannot run here",
    Sighting.WAITING: "left for want of time",
}


def describe_known(report: Report) -> list[str]:
    lines = [
        f"known, met in {counted(count, 'case')}: {entry.reason}" for entry, count in report.known.items() if count
    ]
    unmet = [entry for entry, count in report.known.items() if not count and entry.case is None]
    lines += [f"known, but not met in this run: {entry.reason}" for entry in unmet]
    return [*lines, *describe_stale_entries(report)]


def describe_stale_entries(report: Report) -> Iterator[str]:
    for result in report.results:
        for entry in result.too_common:
            words = f"met more often than its rate of {entry.rate:g} allows, and no longer excused"
            yield f"{result.name}: {words}: {entry.reason}"
    yield from (f"no longer occurs, so remove it from the known findings: {entry.reason}" for entry in report.gone)


def describe_doubt(result: Result) -> str:
    """Why it has no verdict, or nothing if it has one."""
    if result.verdict is Verdict.SKIPPED:
        return next(iter(result.unsupported), "none of its cases can run here")
    match None if result.findings else result.doubt:
        case Doubt.TROUBLE:
            return result.trouble
        case Doubt.UNCLEAR:
            if any(each.standing is Standing.UNCLEAR and not each.replays[1] for each in result.old):
                return "the run ended before it could tell whether the baseline has a failure too. Raise --time"
            return "a failure comes too rarely to say whether the baseline has it"
        case Doubt.NOT_BEGUN:
            return "the run ended before its turn was over. Raise --time"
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
    judged, obstacles = result.checks[Occasion(check)], _obstacles(result, check)
    total = judged + obstacles.total()
    return f"the check of {check} judged {judged:,} of {total:,}, as {why or obstacles.most_common(1)[0][0]}"


def _obstacles(result: Result, check: str) -> Counter[str]:
    """How often each kept a check from judging."""
    return +Counter({each.obstacle: n for each, n in result.checks.items() if each.check == check and each.obstacle})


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
    """In full: what was checked, and what was not or less strictly."""
    yield describe_subject(report)
    yield from describe_stages(report)
    yield from _by_remark(report.searched, _oracle_remark)
    yield from describe_limits(report)
    yield from _by_remark(report.searched, lambda result: _untried_remark(result, report))
    if report.untried:
        yield f"never tried: {', '.join(report.untried)}"
    if report.interrupted:
        yield "interrupted: these are the results so far"


def describe_subject(report: Report) -> str:
    is_seeded = report.seed is not None and any(result.n_drawn for result in report.results)
    return f"{report.subject}, seed {report.seed}" if is_seeded else report.subject


def describe_stages(report: Report) -> Iterator[str]:
    """A line for each, but for a replay."""
    results = [result for result in report.results if result.not_sent is None]
    if sightings := Counter(each for result in results for each in result.catalogue.values()):
        counts = [f"{sightings[each]} {words}" for each, words in _SIGHTINGS.items() if sightings[each]]
        yield f"The catalogue: {counted(sightings.total(), 'fault')} found in this engine before: {in_words(counts)}."
    if toured := [result.short for result in results if result.short.n_alone]:
        n_cases, n_failed = sum(e.n_alone + e.n_pairs for e in toured), sum(each.n_failed for each in toured)
        forms, paired = (max(len(getattr(each, name)) for each in toured) for name in ("forms", "paired_forms"))
        bound = f"{forms} forms of operation, under up to {counted(max(each.n_setups for each in toured), 'set-up')}"
        if not any(result.is_cut_short for result in results):
            bound = f"each of {bound}" + (f", and each ordered pair of the {paired} main ones" if paired else "")
        yield f"Short cases: {n_cases:,}: {bound}." + (f" {n_failed:,} met a fault." if n_failed else "")
    if n_drawn := sum(result.n_drawn for result in results):
        longest = max(result.tally.extremes.length for result in results)
        yield f"Drawn cases: {n_drawn:,}, with sequences of up to {counted(longest, 'token')}."


def describe_limits(report: Report) -> Iterator[str]:
    """What could not be checked. The reasons for a lack of a verdict come first."""
    yield from _by_remark(report.results, _doubt_remark)
    yield from _by_remark([each for each in report.searched if each.n_unopened < each.n_cases], _limit_remarks)


def _by_remark(results: Sequence[Result], remarks_on: Callable[[Result], Iterable[str]]) -> Iterator[str]:
    """Architectures with the same remark share its line."""
    remarks: dict[str, list[str]] = {}
    for result in results:
        for remark in remarks_on(result):
            remarks.setdefault(remark, []).append(result.name)
    return (f"{in_words(names)}: {remark}" for remark, names in remarks.items())


def _doubt_remark(result: Result) -> Iterator[str]:
    if result.verdict in (Verdict.INCONCLUSIVE, Verdict.SKIPPED) or result.trouble:
        yield f"{'cut short' if result.findings else result.verdict}: {result.trouble or describe_doubt(result)}"


def _oracle_remark(result: Result) -> Iterator[str]:
    if result.n_unopened < result.n_cases:
        yield f"judged by {describe_oracle(result)}"


def _untried_remark(result: Result, report: Report) -> Iterator[str]:
    own = [] if report.is_wide else [each for each in result.untried if each not in report.untried]
    if own and result.not_sent is None and result.n_unopened < result.n_cases:
        yield f"never tried {', '.join(own)}"


def _limit_remarks(result: Result) -> Iterator[str]:
    is_replay = result.not_sent is not None
    if result.is_cut_short and not result.findings:
        yield "the run ended before the short cases did"
    elif not is_replay and not result.short.n_tours and not result.findings:
        yield "the short cases were left out"
    elif result.short.n_spared:
        yield "the short cases had no pairs, which are slow here. A run with --time or more --examples has them"
    yield from (f"{counted(count, 'case')} skipped: {reason}" for reason, count in result.unsupported.items())
    if result.tally.n_near_ties:
        yield f"{counted(result.tally.n_near_ties, 'row')} of logits skipped: {NEAR_TIE}"
    for cache, controls in result.blunt.items():
        yield f"with a cache of {cache}, rounding would hide {', or '.join(controls)}"
    hidden = result.controls_that_were(Fate.HIDDEN) + result.controls_that_were(Fate.OLD)
    if hidden := [control for control in hidden if control not in result.controls_that_were(Fate.CAUGHT)]:
        yield f"a fault that is there already would hide {', or '.join(dict.fromkeys(hidden))}"
    judged, why = result.checks[Occasion("logits")], _obstacles(result, "logits")
    if why.keys() - {NEAR_TIE} and not result.lapses:
        share = 1 - judged / (judged + why.total())
        yield f"up to {math.ceil(10 * share) * 10}% of the tokens were not judged, as {why.most_common(1)[0][0]}"
    if not result.checks[Occasion("window")]:
        yield from (f"the window was not checked: {obstacle}" for obstacle in _obstacles(result, "window"))
    if not result.checks[Occasion("reuse")] and (why := _obstacles(result, "reuse")) and not is_replay:
        yield f"the checks of reuse and of hits were left out, as {why.most_common(1)[0][0]}"
    elif not result.checks[Occasion("hits")] and not is_replay and result.essential:
        yield "no request was promised a hit, so only a baseline could have shown a lost one"
    for name, length in () if is_replay else result.thresholds.items():
        if result.tally.extremes.length <= length:
            yield f"{name} never acted, and so was not checked: no sequence had more than {length:,} tokens"
    if result.n_stalls:
        yield f"{result.n_stalls} of the cases stalled once, and ended when run again"


def describe_quirks(report: Report) -> list[str]:
    how = "tried" if report.strict else "avoided (--strict tries them)"
    return [f"quirks {how}: {'; '.join(report.quirks)}"] if report.quirks else []
