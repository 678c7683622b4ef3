"""Case files as pytest tests."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kvcheck.cases.files import load_case
from kvcheck.errors import UsageError, as_usage_errors, printable
from kvcheck.findings.known import load_known
from kvcheck.levels import level_of
from kvcheck.report.text import describe_doubt, describe_failure
from kvcheck.search.loop import replay_into
from kvcheck.search.results import Conclusion, Result
from kvcheck.targets.choice import TargetChoice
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
        if result.verdict is Conclusion.FAILED:
            pytest.fail(printable("\n\n".join(map(describe_failure, result.findings))), pytrace=False)
        if result.verdict is Conclusion.INCONCLUSIVE:
            pytest.fail(f"inconclusive: {describe_doubt(result)}", pytrace=False)
        if result.verdict is Conclusion.SKIPPED:
            pytest.skip(describe_doubt(result))
        for entry in +result.known:
            pytest.xfail(entry.reason)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name

    def _replay(self) -> Result:
        config, lib, known = self.config, self._setting("lib"), self._setting("known")
        if _POOL not in config.stash:
            config.add_cleanup((stack := contextlib.ExitStack()).close)
            config.stash[_POOL] = stack.enter_context(
                Pool(TargetChoice(self._setting("target"), lib=lib), isolate=True)
            )
        pool = config.stash[_POOL]
        case = level_of(pool.target).with_settings(pool.target, load_case(self.path, lib=lib), {})
        replay_into(result := Result.blank(case.arch), pool, case, load_known(known, pool.target) if known else ())
        return result

    def _setting(self, name: str) -> Any:
        return self.config.getoption(f"kvcheck_{name}")
