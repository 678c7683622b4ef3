"""A case and its outcome as plain text."""

from kvcheck.cases.case import Case
from kvcheck.cases.ops import Decode, Op
from kvcheck.fuzz.outcome import Outcome, Status, Tally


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
    assert outcome.failure is not None
    lines = [f"{outcome.failure.kind} in {describe_setup(case)}", *describe_steps(outcome), outcome.failure.message]
    return "\n".join(lines)
