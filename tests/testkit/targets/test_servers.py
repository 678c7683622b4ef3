"""Other projects' servers. Every one is started here, on a loopback port."""

import contextlib
import contextvars
import http.server
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Abort, Case, Kind, Request, ServerOptions, Wait
from kvcheck.ext import Client, Endpoint, Launched
from kvcheck.findings.known import load_known
from kvcheck.protocols.client import PATIENCE
from kvengine import Model

ROOT = Path(__file__).parents[3]
NEEDS = {"llama-server": "llama.cpp", "transformers-batching": "transformers", "mlx-lm-server": "mlx-lm"}
llama_cpp = pytest.mark.needs("llama.cpp")
TURNS = Case(
    "llama",
    (Request("a", tuple(range(9)), 3), Wait(), Request("b", (7,), 3, after="a"), Request("c", (1, 2), 2)),
    context=ServerOptions(),
)


def served_by(name, *more, **keywords):
    return pytest.param(name, *more, marks=pytest.mark.needs(NEEDS[name]), **keywords)


@pytest.mark.parametrize("name", [served_by(name) for name in NEEDS])
def test_a_second_turn_is_a_hit_and_is_right(name):
    outcome = kvcheck.run_case(name, TURNS)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.served[1].reused >= 8
    assert outcome.tally.n_decodes == 9


@pytest.mark.parametrize(
    ("name", "path"),
    [served_by(name, path, id=path.stem) for name in NEEDS for path in (ROOT / "findings" / name).glob("*.json")],
)
def test_a_finding_is_known(name, path):
    """`ci/confirm-server-findings` replays them, and runs their reproducers."""
    case = kvcheck.load_case(path)
    assert any(entry.case == case for file in (ROOT / "known").glob(f"{name}-*") for entry in load_known(file))


@llama_cpp
def test_another_requests_context_is_named_and_shown_without_kvcheck(tmp_path):
    target, case = (
        kvcheck.load_target("llama-server"),
        kvcheck.load_case(ROOT / "findings/llama-server/fork-overwrites-restore.json"),
    )
    outcome = kvcheck.run_case(target, case, explain=True)
    assert re.fullmatch(r"Request \w was answered from request \w's first \d+ tokens?\.", outcome.failure.explanation)
    command = target.reproducer(case, outcome, tmp_path).replace(" python ", f" {shlex.quote(sys.executable)} -I -S ")
    alone = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, check=False)
    assert b"AssertionError: token 1 has logprobs" in alone.stderr


@llama_cpp
def test_shifts_are_exact_on_one_layer_and_not_judged_on_two():
    ops = Request("a", (1, 2, 3, 4, 5, 6)), Wait(), Request("b", (1, 4, 5, 6, 7)), Wait(), Request("c", (9,) * 254, 5)
    case = Case("llama", ops, {"n_layer": 1}, ServerOptions(cache_reuse=2, context_shift=True, n_seq_max=1))
    outcome = kvcheck.run_case("llama-server", case)
    assert (outcome.failure, outcome.served[1].reused, outcome.served[2].n_generated) == (None, 4, 5)
    on_two = kvcheck.run_case("llama-server", Case("llama", ops, {}, case.context))
    assert (on_two.failure, on_two.unsupported, on_two.served[1].reused) == (None, None, 4)


@llama_cpp
def test_a_server_that_does_not_start_gives_its_last_lines(command, tmp_path):
    build = kvcheck.load_target("llama-server").build
    for name, text in {
        build.library.name: "",
        "llama.h": "",
        "llama-server": "#!/bin/sh\necho no room >&2; exit 3",
    }.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        (tmp_path / name).chmod(0o755)
    result = command(f"run llama --target llama-server --lib {tmp_path}")
    assert result.exit_code == 2
    assert "exited with status 3, as it started. Its log ends:\nno room" in result.output


@llama_cpp
def test_a_model_that_the_build_refuses_is_skipped_though_the_server_logs_nothing(monkeypatch, tmp_path):
    kvcheck.tiny_model("llama").save(path := tmp_path / "model.gguf")
    model, target = Model.load(path), kvcheck.load_target("llama-server")
    path.write_bytes(spoilt := path.read_bytes().replace(b"llama", b"lxama"))
    monkeypatch.setattr(Model, "save", lambda _, to: to.write_bytes(spoilt))
    monkeypatch.setattr(Launched, "log", lambda _: "")
    with pytest.raises(kvcheck.Unsupported, match=r"does not load this llama.*unknown model architecture"):
        target.start(model, {name: values[0] for name, values in target.options(model).items()})


@llama_cpp
@pytest.mark.parametrize(("sent", "kind"), [(signal.SIGKILL, Kind.CRASH), (signal.SIGSTOP, Kind.HANG)])
def test_a_server_that_dies_or_stops_answering_is_a_finding(sent, kind, monkeypatch):
    target, servers = kvcheck.load_target("llama-server"), []
    start = target.start
    monkeypatch.setattr(target, "start", lambda *arguments: servers.append(start(*arguments)) or servers[-1])

    def strike(step):
        if step.op == TURNS.ops[2]:
            PATIENCE.set(0.3)
            os.kill(servers[0]._process.pid, sent)

    assert contextvars.copy_context().run(kvcheck.run_case, target, TURNS, watch=strike).failure.kind is kind
    assert kvcheck.run_case(target, TURNS).failure is None


@llama_cpp
def test_an_aborted_request_has_left_the_cache_before_the_next_is_sent():
    ops = []
    for i in range(8):
        ops += [Request(f"a{i}", (i,) * 50, 200), Abort(f"a{i}", i % 2), Request(f"b{i}", (9 + i,) * 255), Wait()]
    outcome = kvcheck.run_case("llama-server", Case("gemma3", tuple(ops), context=ServerOptions()))
    assert (outcome.failure, outcome.unsupported) == (None, None)


@llama_cpp
def test_the_server_ends_when_kvcheck_is_killed(tmp_path):
    code = (
        "import kvcheck, time; target, model = kvcheck.load_target('llama-server'), kvcheck.tiny_model('llama');"
        "server = target.start(model, target._defaults(model)); print(server._process.pid, flush=True); time.sleep(60)"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as parent:
        pid = parent.stdout.readline().decode().strip()
        assert is_running(pid)
        parent.kill()
    deadline = time.monotonic() + 10
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, check=False).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.fixture(scope="module")
def endpoint():
    target, model = kvcheck.load_target("llama-server"), kvcheck.tiny_model("llama")
    with contextlib.closing(target.start(model, {**target._defaults(model), "n_ctx": 2048})) as server:
        yield server.url + "/v1"


@llama_cpp
@pytest.mark.parametrize("oracle", ["exact", "self-replay"])
def test_an_endpoint_is_judged_by_the_oracle_or_by_its_uncached_answers(command, endpoint, tiny_model_path, oracle):
    model = tiny_model_path("llama") if oracle == "exact" else "model.gguf"
    result = command(f"run --target openai --url {endpoint} --model {model} --examples 2 --json out.json --in-process")
    assert result.exit_code == 0, result.output
    [checked] = json.loads(Path("out.json").read_text(encoding="utf-8"))["results"]
    assert (checked["oracle"], checked["reached"]["hits"] > 0) == (oracle, True)


@llama_cpp
def test_an_endpoint_needs_a_model_that_it_serves(command, endpoint):
    assert "needs --model" in command(f"run --target openai --url {endpoint} --in-process").output
    assert "Did you mean model.gguf" in command(f"run --target openai --url {endpoint} --model modl.gguf").output


def test_logprobs_in_columns_are_read_with_their_token_ids():
    """The form that vLLM and SGLang stream."""
    top = {f"token_id:{n}": -n / 2 for n in (6, 5, 4, 3, 2, 1)}
    choice = {"token_ids": [6], "logprobs": {"token_logprobs": [-3.0], "top_logprobs": [top]}}
    events = {"choices": [choice]}, {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"data: {each}\n\n" for each in (*map(json.dumps, events), "[DONE]")).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.handle_request, daemon=True).start()
        client = Client(Endpoint(f"http://127.0.0.1:{mock.server_port}/v1", "any"))
        client.request("a", (1, 2, 3))
        client.wait()
    assert client.answers["a"].completions == [[(6, -3.0, (-0.5, -1.0, -1.5, -2.0, -2.5))]]
    assert client.answers["a"].reused == 2


@pytest.mark.needs("llama.cpp", "newest-llama.cpp")
def test_an_old_fault_under_an_option_that_the_baseline_lacks_is_no_regression(command, newest_llama_cpp):
    case = Case(
        "llama", (Request("a", tuple(range(1, 46)), 3),), {}, ServerOptions(draft="model", kv_unified_per_slot=48)
    )
    kvcheck.save_case(case, "case.json")
    done = command(f"replay case.json --lib {newest_llama_cpp} --baseline-lib {os.environ['KVCHECK_LLAMA_CPP']}")
    assert (done.exit_code, "Also in the baseline, on llama: With drafts" in done.stdout) == (0, True), done.output


@llama_cpp
def test_a_reproducer_is_short_and_the_issue_gives_the_flags_and_the_model(command):
    done = command(f"replay {ROOT}/findings/llama-server/fork-overwrites-restore.json --target llama-server")
    [folder] = Path("kvcheck-findings").iterdir()
    program, issue = ((folder / name).read_text(encoding="utf-8") for name in ("reproduce.py", "issue.md"))
    assert ("confirmed without kvcheck" in done.stdout, len(program.splitlines()) <= 80) == (True, True)
    assert re.search(r"llama-server --model model.gguf .*--parallel 2", issue)
    assert "model.gguf (attached)" in issue
