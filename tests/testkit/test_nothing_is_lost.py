"""Signals, pipes and failed writes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLE = str(ROOT / "tests/samples/case-format-1.json")
ADAPTERS = "tests.testkit.adapters"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use Linux's signals and devices")


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize(
    ("sent", "target", "status"),
    [(signal.SIGINT, "Hangs", 130), (signal.SIGTERM, "Hangs", 130), (signal.SIGTERM, "FailsThenHangs", 1)],
)
def test_a_signal_keeps_the_results_and_leaves_no_worker_and_no_folder(tmp_path, sent, target, status):
    note, out, scratch = tmp_path / "pid", tmp_path / "out", tmp_path / "scratch"
    scratch.mkdir()
    # A background job, as CI may be, starts with SIGINT ignored.
    code = "import signal, kvcheck.cli; signal.signal(signal.SIGINT, signal.default_int_handler); kvcheck.cli.main()"
    line = [sys.executable, "-c", code, "run", "llama", "--target", f"{ADAPTERS}:{target}", "--out", out]
    environment = {**os.environ, "HANG_NOTE": str(note), "TMPDIR": str(scratch)}
    with subprocess.Popen(
        [*line, "--json", tmp_path / "r.json"], cwd=ROOT, env=environment, stdout=subprocess.PIPE
    ) as run:
        while not (note.exists() and note.read_text()):
            assert run.poll() is None
            time.sleep(0.05)
        assert len(list(out.glob("*/case.json"))) == (status == 1)  # written when it was found
        run.send_signal(sent)
        assert b"interrupted" in run.communicate()[0]
    report = json.loads((tmp_path / "r.json").read_text())
    assert (run.returncode, report["interrupted"], len(report["findings"])) == (status, True, status == 1)
    assert not list(scratch.iterdir())
    deadline = time.monotonic() + 10
    while is_running(note.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_report_on_stdout_is_all_that_goes_there(tmp_path):
    line = [sys.executable, "-m", "kvcheck", "run", "llama", "--examples", "1", "--in-process", "--json", "/dev/stdout"]
    with (path := tmp_path / "stdout").open("w") as stdout:
        subprocess.run(line, stdout=stdout, stderr=subprocess.DEVNULL, check=True)
        assert os.path.samestat(path.stat(), os.fstat(stdout.fileno()))
    assert json.loads(path.read_text())["results"][0]["verdict"] == "passed"


def test_a_fifo_is_written_to(command, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor() as reader:
        text = reader.submit(fifo.read_text)
        assert command(f"replay {SAMPLE} --in-process --json fifo").exit_code == 0
        assert json.loads(text.result())["format"] == 1
    assert fifo.is_fifo()


@pytest.mark.parametrize(("target", "status"), [("Fixed", 2), ("DropsARow", 1)])
def test_a_failed_write_costs_no_other(command, target, status):
    done = command(f"replay {SAMPLE} --in-process --target {ADAPTERS}:{target} --json /dev/full --junit r.xml")
    assert (done.exit_code, "/dev/full cannot be written: No space" in done.stderr) == (status, True)
    assert "judged by" in done.stdout
    assert Path("r.xml").exists()
