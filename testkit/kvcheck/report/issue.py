"""A finding as a Markdown text for an engine's tracker. It names no place on this machine."""

import os
import re
from pathlib import Path

from kvcheck.cases.outcome import Cause, Kind
from kvcheck.errors import printable
from kvcheck.findings.finding import Finding
from kvcheck.native.build import Build
from kvcheck.report.contents import Entry, Report
from kvcheck.report.markdown import escaped, fenced
from kvcheck.report.text import describe_baseline, describe_replays, describe_setup, drawn_steps, listed, title

_EXPECTED = {
    Kind.WRONG_LOGITS: "The same numbers as when the same history is computed without a cache, up to rounding.",
    Kind.WRONG_SHAPE: "As many rows of logits, or as many tokens, as were asked for.",
    Kind.WRONG_BOUNDS: "The lowest and highest position of what each sequence holds.",
    Kind.WRONG_REFUSAL: "The last step is valid, and is carried out.",
    Kind.MISSING_REFUSAL: "The last step is refused, and changes nothing.",
    Kind.WRONG_REUSE: "A request reuses no more than a true common prefix, and nothing across a salt.",
    Kind.WRONG_BLOCKS: "The worker can carry out each step, and every token reads what its own prefix computed.",
}
_PRIVATE = (
    "> **Do not post this in public.** It can let one request see another's content. "
    "Send it through the project's private security channel, which its `SECURITY.md` names."
)
_PATH = re.compile(r"(?:(?<![\w$}./:~-])|(?<=\s-[IL]))(?:/|[A-Za-z]:\\)\\?(?:[^/\\\s'\"`:,;()]+[/\\]+)+")
"""The folders of an absolute path."""


def issue_text(report: Report, entry: Entry, program: str, replay: str, build: Build | None) -> str:
    """`program` and `replay` are commands to run in the finding's folder."""

    def block(text: str, language: str = "text") -> str:
        return fenced(_portable(text, finding, build), language)

    def prose(text: str) -> str:
        return escaped(_portable(text, finding, build))

    finding, failure = entry.finding, entry.finding.failure
    model = "the file" if "path" in finding.case.model else "tiny, with random weights:"
    facts = {
        "Version": f"{report.target} {report.version}",
        "Model": f"{model} {describe_setup(finding.case)}",
        "Also in": listed(entry.rows[1:]),
        "Regression": describe_baseline(finding, report.baseline),
    }
    steps = "\n".join(drawn_steps(finding))
    got = "\n".join((failure.message, *failure.details.splitlines()[-12:]))
    shown = "It shows the fault" if entry.commands.confirmed else "It did not show the fault when it was written"
    parts = [
        f"# {prose(f'{report.target}: {title(finding)}')}",
        _PRIVATE * may_leak(finding),
        "\n".join(f"- **{name}:** {prose(text)}" for name, text in facts.items() if text),
        f"## Steps\n\n{block(steps)}",
        f"## Expected\n\n{_EXPECTED.get(failure.kind, 'Each step is carried out or refused, and returns.')}",
        f"## Got\n\n{block(got)}\n\n{describe_replays(finding)}",
        f"## Cause\n\n{prose(failure.explanation) or 'Not traced.'}",
        "## To reproduce",
        f"The attached program needs only {prose(report.target)}. {shown}.\n\n{block(program, 'sh')}" * bool(program),
        f"With kvcheck:\n\n{block(replay, 'sh')}",
        "`PREFIX` is the folder where llama.cpp is installed or built." * bool(build),
    ]
    return printable("\n\n".join(filter(None, parts)) + "\n")


def may_leak(finding: Finding) -> bool:
    """A server keeps its requests apart as sequences, so one that is given another's tokens counts too."""
    foreign = finding.failure.cause in (Cause.WRONG_CONTENTS, Cause.WRONG_STATE, Cause.EXTRA_TOKEN)
    n_seqs = len({seq for op in finding.case.ops for seq in op.ids()})
    return finding.failure.leaks or (foreign and finding.failure.seq is not None and n_seqs > 1)


def _portable(text: str, finding: Finding, build: Build | None) -> str:
    for path in (str(finding.case.model[key]) for key in ("path", "like") if key in finding.case.model):
        text = text.replace(path, Path(path).name)
    if build and len(prefix := os.path.commonpath((build.library, build.header))) > 1:
        text = text.replace(prefix, "PREFIX")
    return _PATH.sub("", text)
