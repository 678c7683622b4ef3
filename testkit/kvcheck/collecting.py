"""Case files as pytest tests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kvcheck.cases.files import load_case
from kvcheck.commands.settings import split_pairs
from kvcheck.errors import UsageError, as_usage_errors, printable
from kvcheck.findings.known import load_known
from kvcheck.levels import level_of
from kvcheck.registry.choice import choose
from kvcheck.report.scope import describe_doubt
from kvcheck.report.text import describe_failure
from kvcheck.search.loop import replay_into
from kvcheck.search.results import Result, Verdict
from kvcheck.workers.pool import Pool
from kvengine import EngineError

_POOL = pytest.StashKey[Pool]()


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield CaseTest.from_parent(self, name="replay")


class CaseTest(pytest.Item):
    def runtest(self) -> None:
        try:
            with as_usage_errors():
                result = self._replay()
        except (UsageError, EngineError, OSError) as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        if result.verdict is Verdict.FAILED:
            pytest.fail(printable("\n\n".join(map(describe_failure, result.findings))), pytrace=False)
        if result.verdict is Verdict.INCONCLUSIVE:
            pytest.fail(f"inconclusive: {describe_doubt(result)}", pytrace=False)
        if result.verdict is Verdict.SKIPPED:
            pytest.skip(describe_doubt(result))
        for entry in +result.known:
            pytest.xfail(entry.reason)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name

    def _replay(self) -> Result:
        stash, known = self.config.stash, self._setting("known")
        arguments = split_pairs(self._setting("with"), "--kvcheck-with")
        choice = choose(self._setting("target"), arguments, lib=self._setting("lib"))
        if _POOL not in stash:
            stash[_POOL] = Pool(choice, isolate=True)
            self.config.add_cleanup(stash[_POOL].close)
        pool, case = stash[_POOL], load_case(self.path, lib=choice.arguments.get("lib"))
        case, result = level_of(pool.target).with_settings(pool.target, case, {}), Result(case.arch)
        replay_into(result, pool, case, load_known(known, pool.target) if known else ())
        return result

    def _setting(self, name: str) -> Any:
        return self.config.getoption(f"kvcheck_{name}")
