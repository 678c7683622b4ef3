"""Only the engine's own faults are findings: not kvcheck's, and not a deployment's habits. And nothing leaks."""

import json
import os
import resource
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kvcheck import Update
from tests.testkit import adapters
from tests.testkit.endpoints import Sound, serving
from tests.testkit.strangers import Server

ONE_REQUEST = {"arch": "llama", "ops": [{"op": "request", "id": "a", "prompt": [1, 2]}]}
KEY = "sk-live/0123456789abcdefXYZ"


@pytest.fixture
def check(command, tiny_model_path):
    """Runs kvcheck against an endpoint with these ways."""

    def run(handler, flags="", **served):
        with serving(handler, **served) as server:
            done = command(
                f"run --url {server.url} --model {tiny_model_path('llama')} --examples 2 --length 6 --in-process "
                f"--json r.json {flags}"
            )
        done.n_requests = server.n_requests
        return done

    return run


def row():
    return json.loads(Path("r.json").read_text(encoding="utf-8"))["results"][0]


def case_file(data):
    Path("case.json").write_text(json.dumps(data), encoding="utf-8")
    return "case.json"


@pytest.mark.parametrize(("cache_type", "most"), [("f32", 1e-4), ("f16", 3e-2)])
def test_an_endpoints_tolerance_follows_its_noise(check, cache_type, most):
    assert check(Sound, cache_type=cache_type).exit_code == 0
    assert row()["tolerance"] <= most


@pytest.mark.parametrize("declared", ["f16", "q8_0"])
def test_a_small_error_after_a_hit_is_caught_whatever_rounding_is_declared(check, declared):
    class Off(Sound):
        def logits(self, logits):
            return logits * 1.002 if self.reused else logits

    done = check(Off, f"--set cache_type={declared}")
    assert (done.exit_code, "\nconfirmed without kvcheck" in done.output) == (1, True), done.output


def test_an_endpoint_that_claims_every_prompt_is_a_finding(check):
    class Boastful(Sound):
        def claim(self):
            return len(self.body["prompt"]) - 1

    done = check(Boastful)
    assert (done.exit_code, "Wrong reuse" in done.output) == (1, True)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("after", [0, 5])
def test_a_refused_key_is_an_error_of_the_set_up(check, status, after):
    class Locked(Sound):
        def answer(self):
            return self.reply(status, {}) if self.server.n_requests > after else super().answer()

    done = check(Locked)
    assert (done.exit_code, "KVCHECK_API_KEY" in done.stderr) == (2, True)


@pytest.mark.parametrize(("status", "headers"), [(429, {"Retry_After": "0.2"}), (503, {})])
def test_a_busy_server_is_waited_for(check, status, headers):
    class Busy(Sound):
        def answer(self):
            if self.server.n_requests % 8 == 0:
                return self.reply(status, {}, **headers)
            return super().answer()

    done = check(Busy)
    assert (done.exit_code, done.n_requests < 1.25 * check(Sound).n_requests) == (0, True)


@pytest.mark.parametrize("retry_after", ["", "3600", "Fri, 31 Dec 2999 23:59:59 GMT"])
def test_the_wait_has_a_bound(check, retry_after):
    class Swamped(Sound):
        def answer(self):
            return self.reply(429, {}, Retry_After=retry_after) if self.server.n_requests > 3 else super().answer()

    done = check(Swamped, "--timeout 1")
    assert (done.exit_code, "busy for more than 1 s" in done.stderr, done.n_requests < 20) == (2, True, True)


class TakesOnlyText(Sound):
    def answer(self):
        self.reply(400, {"error": "prompt must be a string"})


class ReturnsOnlyText(Sound):
    def choice(self, token, top):
        return {"text": "a", "logprobs": None}


@pytest.mark.parametrize(
    ("handler", "words"), [(TakesOnlyText, "token ids, which kvcheck needs"), (ReturnsOnlyText, "returns no token ids")]
)
def test_an_endpoint_without_token_ids_lacks_a_feature(check, handler, words):
    done = check(handler)
    assert (done.exit_code, words in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "logprobs",
    [None, {"content": None}, {"token_logprobs": [None], "top_logprobs": [None]}, {"token_logprobs": None}],
    ids=str,
)
def test_null_logprobs_are_not_judged(check, logprobs):
    class Null(Sound):
        def choice(self, token, top):
            return {"token_ids": [token], "logprobs": logprobs}

    done = check(Null)
    assert (done.exit_code, "the server gave no logprob" in done.stderr) == (2, True)


def test_an_endpoint_that_ignores_salts_lacks_a_feature(check):
    class Unsalted(Sound):
        def may_reuse(self):
            return True

    done = check(Unsalted, "--verbose")
    assert (done.exit_code, "the server ignores cache_salt" in done.output) == (0, True)


@pytest.mark.parametrize(
    "form",
    ["data:{}\n\n", "data: {}\r\n\r\n", "data: {}\r\r", ": ping\n\nevent: x\nid: 1\ndata: {}\n: more\n\n", "lines"],
)
def test_streams_follow_the_standard(check, form):
    class Standard(Sound):
        def written(self, event):
            if form == "lines":
                return "".join(f"data: {line}\n" for line in json.dumps(event, indent=1).splitlines()) + "\n"
            return form.format(json.dumps(event))

    assert check(Standard, "--examples 1").exit_code == 0


def test_a_server_that_has_died_is_said_to_be_gone(check):
    class Mortal(Sound):
        def answer(self):
            if self.server.n_requests < 6:
                return super().answer()
            self.server.socket.close()
            return threading.Thread(target=self.server.shutdown).start()

    done = check(Mortal)
    assert (done.exit_code, "is gone" in done.stderr, "flaky" in done.output) == (2, True, False)


@pytest.mark.parametrize(("timeout", "n_stalls"), [(1, 1), (30, 0)])
def test_one_stall_is_no_finding_and_the_timeout_says_what_a_stall_is(check, timeout, n_stalls):
    class Stalls(Sound):
        def answer(self):
            time.sleep(1.4 if self.server.n_requests == 4 else 0)
            return super().answer()

    assert (check(Stalls, f"--timeout {timeout}").exit_code, row()["n_stalls"]) == (0, n_stalls)


def test_a_slip_in_our_parser_is_ours(check):
    class Strange(Sound):
        def choice(self, token, top):
            return super().choice(token, top) if self.server.n_requests < 4 else {"token_ids": 5, "logprobs": 7}

    done = check(Strange)
    assert (done.exit_code, "a fault of kvcheck or of the adapter" in done.stderr) == (2, True)


class Misfit(Server):
    replaces = ("the tokenizer",)

    def changed(self, update, query):
        return Update(update.id, refusal="too many values to unpack")


class FitsButFails(Misfit):
    def changed(self, update, query):
        return super().changed(update, query) if query.id == "full" else update


@pytest.mark.parametrize(("target", "status"), [("Misfit", 2), ("FitsButFails", 1)])
def test_an_engine_whose_parts_we_replace_is_blamed_only_once_the_simplest_case_passes(command, target, status):
    done = command(f"replay {case_file(ONE_REQUEST)} --target {__name__}:{target} --in-process")
    assert (done.exit_code, "even the simplest case fails" in done.stderr) == (status, status == 2)


def test_a_reproducer_has_the_oracles_numbers_where_the_uncached_answer_is_wrong_too(check):
    done = check(Sound, rope_base=100.0)
    assert (done.exit_code, "\nconfirmed without kvcheck" in done.output) == (1, True), done.output


@pytest.mark.needs("newest-llama.cpp")
def test_a_model_from_a_file_runs_on_the_newest_llama_server(command, tiny_model_path, newest_llama_cpp):
    done = command(f"replay {case_file(ONE_REQUEST)} --model {tiny_model_path('llama')} --lib {newest_llama_cpp}")
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"context": {"n_ubatch": 100_000}}, "n_ubatch must be a whole number from 1 to 65,536"),
        ({"context": {"n_seq_max": 2000}}, "to 1,024"),
        ({"ops": [{"op": "request", "id": "a", "prompt": [1] * 100_001}]}, "100,000 tokens at most"),
        ({"ops": [{"op": "request", "id": "a", "prompt": [1], "max_tokens": 9999, "n": 64}]}, "100,000 tokens at most"),
    ],
)
def test_the_stated_limits_hold_for_a_server(command, changes, words):
    done = command(f"replay {case_file(ONE_REQUEST | changes)} --in-process")
    assert (done.exit_code, words in done.stderr) == (2, True), done.output


@pytest.mark.parametrize("ending", ["", "\r", "\nmore"])
@pytest.mark.parametrize("status", [400, 401, 200])
def test_the_key_reaches_no_output_and_no_file(check, monkeypatch, ending, status):
    class Echoing(Sound):
        def answer(self):
            if self.server.n_requests < 4 or len(self.body["prompt"]) < 5:
                return super().answer()
            said = self.headers["Authorization"]
            return self.reply(status, {"error": f"{said} {said[:-3]} {said.replace('/', '%2F')}"})

    monkeypatch.setenv("KVCHECK_API_KEY", KEY + ending)
    done = check(Echoing, "--html r.html --junit r.xml --summary r.md")
    texts = [done.output, *(path.read_text(errors="replace") for path in Path().rglob("*") if path.is_file())]
    assert done.exit_code == (2 if status == 401 or "more" in ending else 1)
    assert [text for text in texts if "0123456789" in text] == []


class Wordy(adapters.Faulty):
    def damage(self, session):
        session.clear = lambda: Path(os.environ["PLACE"], "weights.bin").read_bytes()


def test_an_issue_text_keeps_no_part_of_a_path_with_spaces(command, tmp_path, monkeypatch):
    (place := tmp_path / "my own files" / "secret project").mkdir(parents=True)
    monkeypatch.setenv("PLACE", str(place / "missing (old)"))
    command(f"replay {case_file({'arch': 'llama', 'ops': [{'op': 'clear'}]})} --target {__name__}:Wordy --in-process")
    [text] = [path.read_text(encoding="utf-8") for path in Path().rglob("issue.md")]
    assert [word for word in ("weights.bin", "own files", "secret", "old)") if word in text] == ["weights.bin"]


def test_a_full_disk_leaves_no_empty_issue_text(tmp_path):
    (tmp_path / "case.json").write_text(
        json.dumps({"arch": "llama", "ops": [{"op": "decode", "tokens": {"0": [1, 2]}}]})
    )
    done = subprocess.run(
        [sys.executable, "-B", "-m", "kvcheck", "replay", "case.json", "--in-process", "--target", f"{__name__}:Small"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "cannot be written" in done.stderr) == (1, True), done.stderr
    assert sorted(path.name for path in tmp_path.glob("kvcheck-findings/*/*")) == ["case.json", "run.sh"]


class Small(adapters.DropsARow):
    def reproducer(self, case, outcome, folder):
        return "true"


def test_a_reader_that_goes_away_costs_neither_the_report_nor_the_exit_status(tmp_path):
    line = f"{shlex.quote(sys.executable)} -m kvcheck run llama --examples 1 --in-process --json r.json"
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"{line} | true"], cwd=tmp_path, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr, (tmp_path / "r.json").exists()) == (0, b"", True)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("pictures", [{"seq 0": ["0 9999999 held # held"]}], "more tokens than a case can"),
        ("pictures", [{"seq 0": ["0 99999 held # held"]}] * 300, "marks"),
        ("case", {"arch": "llama", "ops": [{"repeat": 9999, "ops": [{"op": "clear"}]}]}, "short form"),
    ],
)
def test_an_edited_report_is_refused_before_it_takes_memory(command, key, value, words):
    report = json.loads((Path(__file__).parents[1] / "samples/report-format-1.json").read_text(encoding="utf-8"))
    report["findings"][0][key] = value
    done = command(f"merge {case_file(report)}")
    assert (done.exit_code, words in done.stderr) == (2, True), done.output
