"""A finding as a Markdown text for an engine's tracker. It names no place on this machine."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvcheck.cases.outcome import Cause
from kvcheck.errors import printable
from kvcheck.findings.finding import Finding
from kvcheck.native.build import Build
from kvcheck.report.contents import Fault, Report
from kvcheck.report.devices import describe_device
from kvcheck.report.markdown import escaped, fenced
from kvcheck.report.text import describe_baseline, describe_citation, describe_replays, drawn_steps
from kvcheck.report.wording import in_words, sentence

_PRIVATE = (
    "> **Do not post this in public.** It can let one request see another's content. "
    "Send it through the project's private security channel, which its `SECURITY.md` names."
)
_ROOT = r"(?:(?<![\w$}./:~-])|(?<=\s-[IL])|(?<=file://))(?:/|[A-Za-z]:\\)"
_PATH = re.compile(_ROOT + r"\\?(?:[^/\\\s'\"`:,;()]+[/\\]+)+")
"""The folders of an absolute path."""
_QUOTED_PATH = re.compile(r"""(?<=['"])/[^'"\n]*/(?=[^'"/\n]*['"])""")


@dataclass(frozen=True, kw_only=True)
class Handover:
    """What lies in the finding's folder. The commands are to be run there."""

    program: str
    replay: str
    model_files: Sequence[str]
    command_line: str
    """The one that starts the server, if the target tells."""


def issue_text(report: Report, fault: Fault, setup: Handover, build: Build | None) -> str:
    def block(text: str, language: str = "text") -> str:
        return fenced(_portable(text, finding, build), language)

    def prose(text: str) -> str:
        return escaped(_portable(text, finding, build))

    finding, failure = fault.finding, fault.finding.failure
    model = f"{finding.case.arch}, tiny, with random weights"
    if "path" in finding.case.model:
        model = f"{finding.case.arch}, from {finding.case.model['path']}"
    settings = [f"{name}={value}" for name, value in finding.case.model.items() if name != "path"]
    options = [f"{name}={value}" for name, value in finding.case.context.changed().items()]
    facts = {
        "Version": f"{report.target} {report.version}",
        "Model": ", ".join((model, *settings)),
        "Model's file": in_words([f"{name} (attached)" for name in setup.model_files]),
        "Options": "" if setup.command_line else ", ".join(options),
        "Device": describe_device(finding),
        "Also in": in_words(fault.places[1:]),
        "Before this change": describe_baseline(finding, report.baseline),
    }
    steps = "\n".join(drawn_steps(finding))
    got = "\n".join((failure.message, *failure.details.splitlines()[-12:]))
    shown = "It shows the fault" if fault.commands.confirmed else "It did not show the fault when it was written"
    parts = [
        "# " + prose(f"{report.target}: {sentence(finding).removesuffix('.')}"),
        _PRIVATE if may_leak(finding) else "",
        "\n".join(f"- **{name}:** {prose(text)}" for name, text in facts.items() if text),
        f"## The server\n\n{block(setup.command_line, 'sh')}" if setup.command_line else "",
        f"## Steps\n\n{block(steps)}",
        f"## Expected\n\n{failure.kind.expected}",
        f"## Got\n\n{block(got)}\n\n{describe_replays(finding)}",
        f"## Cause\n\n{prose(f'{failure.explanation} {describe_citation(finding)}') or 'Not traced.'}",
        "## To reproduce",
        f"The attached program needs only {prose(report.target)}. {shown}.\n\n{block(setup.program, 'sh')}"
        if setup.program
        else "",
        f"With kvcheck:\n\n{block(setup.replay, 'sh')}",
        "`PREFIX` is the folder where llama.cpp is installed or built." if build else "",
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
    text = "\n".join(map(_without_real_folders, text.split("\n")))
    return _PATH.sub("", _QUOTED_PATH.sub("", text))


def _without_real_folders(line: str) -> str:
    """A folder's name can hold spaces and any sign, so only the file system can tell where its path ends."""
    for root in reversed([*re.finditer(_ROOT, line)]):
        ends = [each.end() for each in re.compile(r"[/\\]").finditer(line, root.end())]
        real = [end for end in ends if os.path.isdir(line[root.start() : end])]  # noqa: PTH112, as that one can raise
        if real:
            line = f"{line[: root.start()]}/folder/{line[real[-1] :]}"  # which `_PATH` takes, with any that follow
    return line
