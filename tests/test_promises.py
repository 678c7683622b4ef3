"""What was written against a release keeps working, and what was stored with it keeps opening."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import kvcheck
from kvcheck.cli import app
from kvengine import Batch, Context

SAMPLES = Path(__file__).parent / "samples"


def test_a_case_of_format_1_runs():
    outcome = kvcheck.replay(SAMPLES / "case-format-1.json")
    assert (outcome.failure, len([step for step in outcome.steps if not step.probe])) == (None, 7)


def saved_hybrid():
    context = Context(kvcheck.tiny_model("granitehybrid", d_state=2), n_seq_max=2)
    context.decode(Batch.of({0: [1, 2, 3]}))
    context.memory.seq_add(0, 1, None, 2)
    context.memory.seq_cp(0, 1)
    return context


def saved_windows():
    model = kvcheck.tiny_model("gemma3", n_layer=2, window_period=2, window=2, head_dim=4)
    context = Context(model, n_seq_max=2, n_ubatch=1)
    context.decode(Batch.of({0: range(8)}))
    context.memory.seq_add(0, 7, None, 1)
    context.memory.seq_cp(0, 1)
    return context


@pytest.mark.parametrize(
    ("saved", "sample"), [(saved_hybrid, "state-format-1.bin"), (saved_windows, "state-format-1-iswa.bin")]
)
def test_a_saved_state_of_format_1_loads(saved, sample):
    original, batch = saved(), Batch.of({(0, 1): [4]})
    loaded = Context(original.model)
    loaded.load_state((SAMPLES / sample).read_bytes())
    assert np.allclose(loaded.decode(batch), original.decode(batch), atol=3e-5)


def keys(data, path=""):
    if isinstance(data, list):
        return {key for item in data for key in keys(item, path)}
    items = data.items() if isinstance(data, dict) else ()
    return {path} | {key for name, value in items for key in keys(value, f"{path}.{name}")}


def write_report(path):
    target = "tests.testkit.adapters:DropsARow"
    CliRunner().invoke(
        app,
        [
            "replay",
            str(SAMPLES / "case-format-1.json"),
            "--target",
            target,
            "--json",
            str(path),
            "--out",
            str(path.parent),
        ],
    )


def test_a_report_has_every_key_of_format_1(tmp_path):
    write_report(path := tmp_path / "report.json")
    old, new = (json.loads(file.read_text(encoding="utf-8")) for file in (SAMPLES / "report-format-1.json", path))
    assert new["format"] == 1
    assert keys(old) <= keys(new)
