"""`kvcheck run`."""

import hashlib
import re
import shlex
import tempfile
from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir
from rich.console import Console

from kvcheck.cases.files import format_case, save_case
from kvcheck.commands import FINDINGS, INTERRUPTED, PASSED
from kvcheck.commands.settings import parse_settings
from kvcheck.errors import UsageError
from kvcheck.fuzz.findings import Finding
from kvcheck.fuzz.runner import Runner
from kvcheck.fuzz.search import Budget, Search
from kvcheck.models.catalogue import canonical_name
from kvcheck.report.terminal import print_summary, progress
from kvcheck.report.text import describe_failure
from kvcheck.targets.choice import TargetChoice

ONE_OF_EACH_KIND = ("llama", "gemma3", "mamba2", "granitehybrid")


def main(
    *,
    archs: list[str] | None,
    target: str,
    backend: str,
    lib: str | None,
    settings: list[str] | None,
    seed: int,
    examples: int | None,
    time: float | None,
    jobs: int,
    timeout: float,
    out: Path,
) -> int:
    names = list(dict.fromkeys(canonical_name(name) for name in archs or ONE_OF_EACH_KIND))
    budget = Budget(seed=seed, examples=examples, seconds=time and time / len(names))
    choice, console = TargetChoice(target, backend.lower(), lib), Console(highlight=False)
    if not (existing := next(path for path in (out, *out.absolute().parents) if path.exists())).is_dir():
        raise UsageError(f"--out must be a folder, and {existing} is a file")
    interrupted = False
    with Runner(choice, jobs=jobs, timeout=timeout) as runner, tempfile.TemporaryDirectory() as scratch:
        set_hypothesis_home_dir(scratch)  # or it leaves a .hypothesis folder wherever the command is run
        searches = [Search(runner, name, budget, parse_settings(settings)) for name in names]
        try:
            for search in searches:
                with progress(console, search.result.arch, budget.n_cases) as update:
                    search.run(update)
        except KeyboardInterrupt:
            interrupted = True

    results = [search.result for search in searches]
    findings = [finding for result in results for finding in result.findings]
    for finding in findings:
        console.out(f"\n{describe_failure(finding.case, finding.outcome)}")
        console.out(f"replay: {_replay_command(_write(finding, out), choice)}")
    print_summary(console, results)
    if findings or interrupted:
        return FINDINGS if findings else INTERRUPTED
    if all(result.verdict == "skipped" for result in results):
        raise UsageError("nothing was checked")
    return PASSED


def _write(finding: Finding, out: Path) -> Path:
    """The folder is named after the case's content, so a later run overwrites no other finding."""
    digest = hashlib.sha256(format_case(finding.case).encode()).hexdigest()[:6]
    words = (finding.case.arch, *dict.fromkeys(finding.pattern.ops), finding.failure.kind, digest)
    path = out / re.sub(r"\W+", "-", " ".join(words)) / "case.json"
    save_case(finding.case, path)
    return path


def _replay_command(path: Path, choice: TargetChoice) -> str:
    flags = {"--target": choice.name, "--backend": choice.backend, "--lib": choice.lib}
    given = [
        word for flag, value in flags.items() if value not in (None, "engine", "cpu") for word in (flag, str(value))
    ]
    return shlex.join(["kvcheck", "replay", str(path), *given])
