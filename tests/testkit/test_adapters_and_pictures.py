"""Requests under an adapter, with a picture, or as a chat. The same tokens under another one are no hit."""

import json
import runpy
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Status, Wait
from kvcheck.models.tokenizer import chat_tokens
from kvcheck.targets.server.target import ServerTarget
from tools.prove_serving import FAULTS, planted

TEXT = tuple(range(1, 13))
SERVERS = ["server", pytest.param("llama-server", marks=pytest.mark.needs("llama.cpp"))]


def in_turn(*variants, prompt=TEXT):
    return tuple(op for i, more in enumerate(variants) for op in (Request(str(i), prompt, 2, **more), Wait()))


def reused(outcome):
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert {step.status for step in outcome.steps} == {Status.ACCEPTED}
    return [each.reused for each in outcome.served if each.id.isdigit()]


@pytest.mark.parametrize("name", SERVERS)
def test_an_adapter_or_a_scale_has_its_own_logits_and_its_own_cache(name):
    ops = in_turn({}, {"adapter": "p"}, {"adapter": "p"}, {"adapter": "r"}, {"adapter": "q"})
    assert [n > 0 for n in reused(kvcheck.run_case(name, Case("llama", ops, context=ServerOptions())))] == [
        0,
        0,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize(("arch", "length"), [("qwen3vl", 4), ("gemma3", 6)])
def test_the_same_text_with_another_picture_is_no_hit(name, arch, length):
    length = min(length, 4) if name == "server" else length
    ops = in_turn(*({"images": ((1, length, picture),)} for picture in (0, 0, 1)))
    first, same, other = reused(kvcheck.run_case(name, Case(arch, ops, context=ServerOptions())))
    assert (first, same > length, other <= 2) == (0, True, True)


class Careless(ServerTarget):
    """It drops a field of every request after the first."""

    def __init__(self, field):
        self.field = field

    def start(self, model, options):
        server, firsts = super().start(model, options), []
        send = server.send

        def careless(query):
            firsts.append(getattr(query, self.field))
            send(kvcheck.Query(**vars(query) | {self.field: firsts[0]}) if query.id.isdigit() else query)

        server.send = careless
        return server


@pytest.mark.parametrize(
    ("field", "values"), [("adapter", ["p", "r"]), ("images", [((1, 4, 0),), ((1, 4, 1),)])], ids=["scale", "picture"]
)
@pytest.mark.parametrize(("cache", "kind"), [(True, Kind.WRONG_REUSE), (False, Kind.WRONG_LOGITS)])
def test_a_server_that_keeps_the_first_one_is_caught(field, values, cache, kind):
    ops = in_turn(*({field: value, "cache": cache} for value in values))
    assert kvcheck.run_case(Careless(field), Case("llama", ops, context=ServerOptions())).failure.kind is kind


def chat_of(*questions):
    asked = (chat_tokens([("system", TEXT), ("user", each)]) for each in questions)
    return tuple(op for i, prompt in enumerate(asked) for op in (Request(str(i), prompt), Wait()))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("turns-are-no-checkpoints", Kind.LOST_HIT), ("turn-is-filed-with-its-newline", Kind.WRONG_LOGITS)],
)
def test_a_state_goes_back_to_the_end_of_a_turn(fault, kind):
    case = Case("mamba2", chat_of(b"Hi", b"Ho"), context=ServerOptions(n_ctx=256, chats=True, checkpoint_every=64))
    assert reused(kvcheck.run_case("server", case)) == [0, len(TEXT) + len("<system\n>")]
    assert kvcheck.run_case(planted(FAULTS[fault]), case).failure.kind is kind


def test_a_heads_drafts_end_with_a_preemption():
    ops = (Request("a", TEXT[:8], 12), Request("b", TEXT[4:], 12))
    case = Case("llama", ops, context=ServerOptions(n_ctx=24, n_batch=5, n_draft=3, mtp=True))
    sound = kvcheck.run_case("server", case)
    assert (sound.failure, {"preemptions", "rejected drafts"} <= sound.reached) == (None, True)
    assert kvcheck.run_case(planted(FAULTS["heads-drafts-outlive-a-preemption"]), case).failure


def test_an_adapter_that_the_oracle_lacks_is_not_sent():
    outcome = kvcheck.run_case("server", Case("llama", in_turn({}, {"adapter": "mine"}), context=ServerOptions()))
    assert outcome.steps[2].note == "the server has only the adapters p, q, r"


@pytest.mark.needs("llama.cpp")
def test_a_chat_goes_through_the_template(monkeypatch):
    from kvcheck.targets.llama_cpp.server import LlamaServer

    paths, call = [], LlamaServer.call
    monkeypatch.setattr(LlamaServer, "call", lambda self, path, body=None: paths.append(path) or call(self, path, body))
    prompt = chat_tokens([("system", TEXT), ("user", b"Hi")])
    case = Case("llama", in_turn({}, {}, prompt=prompt), context=ServerOptions(jinja=True))
    assert reused(kvcheck.run_case("llama-server", case)) == [0, len(prompt) - 1]
    assert paths.count("/v1/chat/completions") == 2


@pytest.mark.needs("llama.cpp")
def test_a_chats_accepted_drafts_are_no_finding():
    ops = (Request("0", chat_tokens([("system", b"jd"), ("user", b"l")]), 3),)
    case = Case("granitehybrid", ops, context=ServerOptions(jinja=True, draft="model"))
    assert reused(kvcheck.run_case("llama-server", case)) == [0]


@pytest.mark.needs("llama.cpp")
def test_what_only_resembles_a_chat_is_sent_as_it_is():
    whole = chat_tokens([("system", b"jd"), ("user", b"l")])
    prompts = whole[:12] + whole[16:], chat_tokens([("user", b"a"), ("assistant", b"b")]), chat_tokens([("user", b"")])
    ops = tuple(op for i, prompt in enumerate(prompts) for op in (Request(str(i), prompt), Wait()))
    assert len(reused(kvcheck.run_case("llama-server", Case("llama", ops, context=ServerOptions(jinja=True))))) == 3


@pytest.mark.needs("llama.cpp")
def test_a_reproducer_has_the_adapters_and_the_pictures(tmp_path, monkeypatch):
    target = kvcheck.load_target("llama-server")
    case = Case("qwen3vl", in_turn({"adapter": "r", "images": ((1, 4, 0),)}), context=ServerOptions())
    outcome = kvcheck.run_case(target, case)
    failure = kvcheck.Failure(Kind.WRONG_LOGITS, "", request="0", allowed=1e-3)
    target.reproducer(case, kvcheck.Outcome(outcome.steps[:2], failure), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_SERVER", str(target.build.program("llama-server")))
    runpy.run_path("reproduce.py", run_name="__main__")
    assert {"adapter-0.gguf", "mmproj-seeing.gguf"} < {path.name for path in tmp_path.iterdir()}


@pytest.mark.needs("llama.cpp")
def test_a_case_that_is_approximate_runs_and_only_its_hits_are_not_judged(command):
    ops = (Request("a", TEXT), Wait(), Request("b", (*TEXT[1:], 99)), Wait())
    kvcheck.save_case(Case("llama", ops, context=ServerOptions(n_seq_max=1, cache_reuse=1)), "case.json")
    assert command("replay case.json --target llama-server --json r.json").exit_code == 0
    assert "are approximate" in json.dumps(json.loads(Path("r.json").read_text())["results"][0]["checks"])
