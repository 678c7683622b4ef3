"""Endpoints that take text, or several completions. Every server is started here, on a loopback port."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Request, ServerOptions, Wait
from kvcheck.ext import Client, Endpoint, Launched
from tests.testkit.endpoints import Chatting, Forking, Sound, Texting, serving
from tests.testkit.test_fixtures import llama_server

EVERY_LETTER = (32, 32, *range(128), 32)
TURNS = (Request("a", (32, 32, 0, 4, 32), 3), Wait(), Request("b", (7,), 3, after="a"))


@pytest.fixture
def case(tiny_model_path):
    return lambda *ops: Case("llama", ops, {"path": tiny_model_path("llama")}, ServerOptions())


@pytest.fixture
def check(command, tiny_model_path):
    def run(url, flags="", model=None):
        model = model or tiny_model_path("llama")
        return command(f"run --url {url} --model {model} --examples 2 --length 4 --in-process --json r.json {flags}")

    return run


def row():
    return json.loads(Path("r.json").read_text(encoding="utf-8"))["results"][0]


def served(handler, case):
    with serving(handler) as server:
        return kvcheck.run_case(kvcheck.load_target("openai", url=server.url), case)


def test_ids_that_come_before_their_logprobs_are_kept(case):
    class Ahead(Sound):
        def events(self):
            first, *rest, usage = super().events()
            for event in rest:
                first["choices"][0]["token_ids"].append(event["choices"][0]["token_ids"].pop())
            return first, *rest, usage

    outcome = served(Ahead, case(*TURNS))
    assert (outcome.failure, outcome.tally.n_decodes) == (None, served(Sound, case(*TURNS)).tally.n_decodes)


@pytest.mark.parametrize("handler", [Texting, Chatting])
def test_the_route_is_found_and_a_wrong_hit_is_caught(case, handler):
    class Off(handler):
        def logits(self, logits):
            return logits * 1.002 if self.reused else logits

    outcome = served(handler, case(*TURNS))
    assert (outcome.failure, outcome.served[1].reused, outcome.tally.n_decodes) == (None, 7, 7)
    assert served(Off, case(*TURNS)).failure.request == "b"


def test_a_reproducer_speaks_the_same_route(command, case):
    class Off(Chatting):
        def logits(self, logits):
            return logits * 1.002 if self.reused else logits

    kvcheck.save_case(stored := case(*TURNS), "case.json")
    with serving(Off) as server:
        done = command(f"replay case.json --url {server.url} --model {stored.model['path']} --in-process")
    assert (done.exit_code, "\nconfirmed without kvcheck" in done.output) == (1, True), done.output


class Templated(Chatting):
    def text(self):
        return f"<user>{super().text()}"


class Trimming(Chatting):
    def text(self):
        return super().text().strip(" ")


class Uncounted(Chatting):
    def written(self, event):
        return "" if "usage" in event else super().written(event)


@pytest.mark.parametrize(("handler", "count"), [(Templated, 39), (Trimming, 31), (Uncounted, "no")])
def test_a_text_that_is_not_read_letter_by_letter_is_no_finding(case, handler, count):
    assert f"chat: it counts {count} tokens in a prompt of 33 letters" in served(handler, case(*TURNS)).unsupported


def test_a_text_that_is_misread_later_is_an_error_of_the_set_up(case):
    class Truncating(Chatting):
        def text(self):
            return super().text()[-40:]

    with pytest.raises(kvcheck.UsageError, match="counts 40 tokens in a prompt of 95 letters"):
        served(Truncating, case(*TURNS))


@pytest.mark.parametrize(("shown", "n_judged"), [(None, 0), ("\ufffd", 1)])
def test_an_answer_is_judged_only_as_far_as_its_text_tells_its_tokens(case, shown, n_judged):
    class Lossy(Chatting):
        def events(self):
            for i, event in enumerate(super().events()):
                if i == 1 and "choices" in event:
                    [listed] = event["choices"][0]["logprobs"]["content"]
                    event["choices"][0]["logprobs"]["content"] = [{**listed, "token": shown}] if shown else []
                yield event

    outcome = served(Lossy, case(Request("a", (1, 2), 4)))
    assert (outcome.failure, outcome.served[0].n_generated) == (None, n_judged)


def test_a_route_is_given_up_only_if_two_texts_show_no_logprobs(case):
    def mute_for(n_requests):
        class Mute(Chatting):
            def choice(self, token, top):
                return super().choice(token, top) if self.server.n_requests > n_requests else {}

        return served(Mute, case(*TURNS)).unsupported

    assert (mute_for(1), "chat: it gives no logprobs" in mute_for(2)) == (None, True)


def test_an_answer_in_text_that_is_cut_short_is_a_finding(case):
    class Curt(Chatting):
        def events(self):
            self.body["max_tokens"] = 1
            return super().events()

    assert served(Curt, case(*TURNS)).failure.kind == "wrong shape"


def test_without_a_count_of_cached_tokens_only_the_users_word_gives_a_pass(check):
    class Silent(Chatting):
        def claim(self):
            return None

    with serving(Silent) as server:
        assert "there were no hits" in check(server.url).stderr
        done = check(server.url, "--with assume_hits=true --verbose")
    assert (done.exit_code, "does not count cached tokens" in " ".join(done.output.split())) == (0, True)


def test_each_of_several_completions_is_judged(case):
    class SecondIsOff(Forking):
        def logits(self, logits):
            return logits * 1.002 if self.index == 1 else logits

    forked = case(Request("a", (1, 2, 3), 2, n=3))
    outcome = served(Forking, forked)
    assert (outcome.failure, outcome.tally.n_decodes) == (None, 3 * 2 + 1)
    assert "of completion 2 of request a" in served(SecondIsOff, forked).failure.message


def test_an_endpoint_that_ignores_n_is_not_sent_it(case):
    class Single(Forking):
        def events(self):
            self.body.pop("n", None)
            return super().events()

    outcome = served(Single, case(Request("a", (1, 2), n=2), Request("b", (1, 2))))
    assert (outcome.failure, [each.id for each in outcome.served]) == (None, ["b", "full", "new"])


def logprobs_of_every_letter(url, name, route):
    with contextlib.closing(Endpoint(url, name, route=route)) as endpoint:
        client = Client(endpoint)
        client.request("a", EVERY_LETTER, cache=False)
        client.wait()
    return client.answers["a"].completions[0][0].top


@pytest.mark.needs("llama.cpp")
def test_llama_server_reads_text_and_chat_as_it_reads_ids(check, tiny_model_path, tmp_path):
    with llama_server(tiny_model_path("llama"), tmp_path / "log") as port:
        url = f"http://127.0.0.1:{port}/v1"
        ids, text, chat = (logprobs_of_every_letter(url, "any", route) for route in ("ids", "text", "chat"))
        assert (len(ids), text, chat) == (5, ids, ids)
        done = check(url, "--with route=chat")
    assert (done.exit_code, row()["reached"]["hits"] > 0) == (0, True), done.output


@pytest.fixture
def ollama(request, command, tmp_path):
    """Its URL. As the manual says, it is given tiny models, each under the name of its file."""
    if not shutil.which("ollama"):
        is_required = "ollama" in request.config.getoption("--require")
        (pytest.fail if is_required else pytest.skip)("needs ollama: put $(ci/install-ollama)/bin on PATH")
    environment = {**os.environ, "HOME": str(tmp_path), "OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    environment.pop("OLLAMA_MODELS", None)
    server = Launched(["ollama", "serve"], environment=environment, listening=r"Listening on (127.0.0.1:\d+) ")

    def call(*words):
        subprocess.run(["ollama", *words], env=environment, capture_output=True, check=True, timeout=60)

    with contextlib.closing(server), contextlib.ExitStack() as models:
        environment["OLLAMA_HOST"] = server.url
        for arch in ("llama", "gemma3"):
            command(f"make {arch} -o {arch}.gguf")
            Path("Modelfile").write_text(f"FROM ./{arch}.gguf\nPARAMETER num_thread 1\n", encoding="utf-8")
            call("create", arch)
            models.callback(call, "stop", arch)  # each has a process of its own, which would outlive the server
        yield f"http://{server.url}/v1"


def test_ollama_is_checked_on_its_own_route_and_what_is_left_out_is_named(check, ollama):
    done = check(ollama, "--verbose", "llama.gguf")
    assert (done.exit_code, row()["oracle"]) == (0, "exact"), done.output
    assert "the checks of reuse and of hits" in " ".join(done.output.split())
    assert len(logprobs_of_every_letter(ollama, "llama", "ollama")) == 5


def test_ollamas_window_is_a_token_too_wide(ollama):
    window = kvcheck.tiny_model("gemma3").hparams.window
    ops = (Request("within", tuple(range(1, 1 + window))), Wait(), Request("past", tuple(range(2, 3 + window))))
    case = Case("gemma3", ops, {"path": "gemma3.gguf"}, ServerOptions())
    failure = kvcheck.run_case(kvcheck.load_target("openai", url=ollama), case).failure
    assert (failure.kind, failure.request) == ("wrong logits", "past")
