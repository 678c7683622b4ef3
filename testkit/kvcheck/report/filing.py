"""A folder for each fault, written as soon as it is found."""

import hashlib
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvcheck.cases.files import format_case, save_case
from kvcheck.cases.text_files import write_text
from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.findings.confirmation import TO_START, doubt_about, passes
from kvcheck.findings.finding import Finding
from kvcheck.protocols.declarations import Launching, Reproducing, declared
from kvcheck.registry.choice import TargetChoice
from kvcheck.report.contents import Commands, Fault, Report, key_of
from kvcheck.report.issue import Handover, issue_text
from kvcheck.search.neighbours import without_the_trigger
from kvcheck.search.results import Result
from kvcheck.workers.pool import Pool
from kvengine import EngineError


class Filer:
    def __init__(self, pool: Pool, choice: TargetChoice, out: Path) -> None:
        self.errors: list[str] = []
        """The writes that failed. None of them stops the run."""
        self.filed: dict[str, Commands] = {}
        self._pool, self._choice, self._out = pool, choice, out
        self._seen: list[tuple[int, ...]] = []

    def file(self, report: Report, *, with_programs: bool = True) -> None:
        """The first finding of each pattern. A run that is being cut short has no time for programs."""
        if (seen := _identities(report.results)) == self._seen:
            return
        for group in (fault.findings for fault in report.faults):
            text, folder = key_of(group[0]), self._folder(group[0])
            try:
                if text not in self.filed:
                    self.filed[text] = Commands(self._replay_command(folder / "case.json"))
                    save_case(group[0].case, folder / "case.json")
                    if details := group[0].failure.details:
                        write_text(folder / "stderr.txt", details + "\n")
                    if with_programs:
                        self.filed[text] = self._with_program(self.filed[text], group[0], folder)
                if folder.is_dir():
                    self._write_issue(report, Fault(group, self.filed[text]), folder / "issue.md")
                    self.filed[text] = replace(self.filed[text], issue=str(folder / "issue.md"))
            except OSError as error:
                self.errors.append(f"{folder} cannot be written: {error.strerror or error}. Its case is:\n{text}")
        self._seen = seen

    def _folder(self, finding: Finding) -> Path:
        """Named after the case's content, so that a later run overwrites no other finding."""
        content = f"{self._pool.target.name}{format_case(finding.case)}".encode(errors="replace")
        ops = list(dict.fromkeys(finding.pattern.ops))[:3]
        words = (finding.case.arch, *ops, finding.failure.kind, hashlib.sha256(content).hexdigest()[:6])
        return self._out / re.sub(r"\W+", "-", " ".join(words))

    def _with_program(self, commands: Commands, finding: Finding, folder: Path) -> Commands:
        try:
            with as_usage_errors():
                if not (isinstance(self._pool.target, Reproducing) and finding.failure.kind.has_program):
                    if "path" not in finding.case.model and not isinstance(self._pool.target, Reproducing):
                        finding.case.build_model().save(folder / "model.gguf")
                    return commands
                command = self._pool.write_reproducer(finding.case, finding.outcome, folder)
        except (UsageError, EngineError) as error:
            return replace(commands, standalone=f"none: {error}".splitlines()[0])
        write_text(folder / "run.sh", f'cd "$(dirname "$0")" || exit 2\n{command}\n')
        doubt = doubt_about(command, folder, finding.failure, self._patience()) or self._doubt_of_control(finding)
        self._pool.time_left()  # a program that the run's end has stopped shows nothing
        standalone = shlex.join(["sh", str(folder / "run.sh")])
        return replace(commands, standalone=standalone, confirmed=doubt is None, doubt=doubt or "")

    def _doubt_of_control(self, finding: Finding) -> str | None:
        """A program may hold our adapter, and so our own bug. The same program without the trigger must pass."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                with as_usage_errors():
                    control = without_the_trigger(finding, self._pool)
                    if control is None:
                        return "no case passes, and so the program has no control"
                    command = self._pool.write_reproducer(*control, Path(folder))
            except (UsageError, EngineError) as error:
                return f"its control cannot be written: {error}".splitlines()[0]
            return None if passes(command, Path(folder), self._patience()) else "it fails without the trigger too"

    def _patience(self) -> float:
        return min(self._pool.timeout + TO_START, self._pool.time_left())

    def _write_issue(self, report: Report, fault: Fault, path: Path) -> None:
        script, engine = path.with_name("run.sh"), self._pool.target
        build = declared(engine).build
        program = script.read_text(encoding="utf-8").partition("\n")[2].strip() if script.exists() else ""
        hidden = {name: "URL" if name == "url" else value for name, value in self._choice.arguments.items()}
        target = replace(self._choice, arguments=hidden | {"lib": "PREFIX"} if build else hidden)
        replay = shlex.join(["kvcheck", "replay", "case.json", *target.words()])
        models = sorted(each.name for each in path.parent.iterdir() if _is_a_model(each))
        command_line = engine.command_line(fault.finding.case) if isinstance(engine, Launching) else ""
        handover = Handover(program=program, replay=replay, model_files=models, command_line=command_line)
        write_text(path, issue_text(report, fault, handover, build))

    def _replay_command(self, path: Path) -> str:
        return shlex.join(["kvcheck", "replay", str(path), *self._choice.words()])


def _is_a_model(path: Path) -> bool:
    return path.suffix == ".gguf" or (path / "config.json").is_file()


def _identities(results: Sequence[Result]) -> list[tuple[int, ...]]:
    return [tuple(id(finding.case) for finding in result.findings) for result in results]
