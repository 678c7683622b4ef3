import shlex

import pytest
from typer.testing import CliRunner

from kvcheck.cli import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
