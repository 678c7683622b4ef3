"""Hits that are lost, repeated or stale; and `kvcheck reuse`."""

import dataclasses
import re
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Request, Reset, ServerOptions, Wait
from kvcheck.generate.conversations import CONVERSATIONS
from kvcheck.models.real_sizes import real_window
from kvcheck.search.loop import replay_into
from kvcheck.targets.server.target import ServerTarget
from kvcheck.workers.pool import Pool
from tests.testkit.endpoints import Sound, serving
from tools.prove_serving import FAULTS, planted

TEXT, OTHER = tuple(range(1, 21)), tuple(range(50, 70))


def in_turn(*ops, arch="llama", **options):
    steps = [step for op in ops for step in ((op, Wait()) if isinstance(op, Request) else (op,))]
    return Case(arch, tuple(steps), context=ServerOptions(**options))


NEXT_TURN = in_turn(Request("a", TEXT, 3), Request("b", (7,), after="a"))
EDITED = in_turn(Request("a", TEXT), Request("b", (*TEXT[:18], 99)), arch="mamba2", checkpoint_every=8)
OFFLOADED = in_turn(
    Request("a", TEXT), Request("b", OTHER), Request("x", (9,)), Request("c", (*TEXT, 7)), n_resident=2, n_offloaded=32
)
AFTER_A_RESET = in_turn(Request("a", TEXT), Reset(), Request("b", TEXT), n_offloaded=4)


class PromisesNothing(ServerTarget):
    def features(self, model, options):
        return dataclasses.replace(super().features(model, options), promises=())


class KeepsFewer(PromisesNothing):
    def start(self, model, options):
        return super().start(model, {**options, "n_offloaded": 0})


@pytest.mark.parametrize(
    ("fault", "case", "kind", "words"),
    [
        (
            "answer-is-not-stored",
            NEXT_TURN,
            "lost hit",
            "Request b could have reused 22 tokens of request a, and reused 20.",
        ),
        (
            "checkpoints-are-not-stored",
            EDITED,
            "lost hit",
            "Request b could have reused 16 tokens of request a, and reused 0.",
        ),
        ("offloaded-entries-are-not-searched", OFFLOADED, "lost hit", "it finds again what it has offloaded"),
        ("hit-is-reported-and-computed-again", NEXT_TURN, "repeated work", "to reuse 22 of its 24 tokens, but 24 were"),
        ("reset-keeps-the-offloaded-entries", AFTER_A_RESET, "stale hit", "reused 16 tokens, and only 0 came after"),
    ],
    ids=lambda value: value if value in [*FAULTS] else "",
)
def test_a_fault_with_right_answers_is_caught(fault, case, kind, words):
    failure = kvcheck.run_case(planted(FAULTS[fault]), case).failure
    assert (failure.kind, words in f"{failure.message} {failure.explanation}") == (kind, True)
    assert kvcheck.run_case("server", case).failure is None


def test_what_had_to_be_evicted_is_no_lost_hit():
    outcome = kvcheck.run_case("server", dataclasses.replace(OFFLOADED, context=ServerOptions(n_resident=2)))
    assert (outcome.failure, outcome.served[3].reused, outcome.served[3].n_ideal) == (None, 0, 20)


def test_a_lost_hit_is_shrunk_and_names_the_option_that_cures_it():
    target = planted(FAULTS["offloaded-entries-are-not-searched"])
    [finding] = kvcheck.find_faults(target, "llama", quick=True, max_findings=1).findings
    assert sum(op.name == "request" for op in finding.case.ops) <= 4
    assert re.fullmatch(r"Request \w could have reused .* With \w+=\d+, it reuses \d+\.", finding.failure.explanation)


def compared(new, old):
    result = kvcheck.Result("llama")
    with Pool(new()) as pool, Pool(old()) as baseline:
        replay_into(result, pool, OFFLOADED, (), baseline)
    return result


def test_less_reuse_than_the_baselines_is_new_and_more_is_a_gain():
    loss, gain, same = (
        compared(*pair) for pair in ((KeepsFewer, PromisesNothing), (PromisesNothing, KeepsFewer), (KeepsFewer,) * 2)
    )
    words = "Request c could have reused 20 tokens of request a, and reused 0."
    assert [(each.failure.kind, each.failure.explanation.startswith(words)) for each in loss.findings] == [
        ("lost hit", True)
    ]
    assert (gain.verdict, [each.failure.kind for each in gain.fixed]) == ("passed", ["lost hit"])
    assert (same.verdict, same.listed) == ("passed", [])


def test_a_run_says_so_if_nothing_was_promised(command):
    done = command(f"run llama --target {__name__}:PromisesNothing --examples 3 --length 4 --in-process")
    assert (done.exit_code, "no request was promised a hit" in done.stdout) == (0, True)


class Forgets(Sound):
    """It keeps a prompt only if the next one has all of it."""

    def may_reuse(self):
        held = self.server.held
        return super().may_reuse() and self.body["prompt"][: len(held)] == list(held)


class NeverReuses(Sound):
    def may_reuse(self):
        return False


@pytest.mark.parametrize(
    ("handler", "second", "settings", "status"),
    [
        (NeverReuses, (*range(1, 91), 5), "", 1),
        (Forgets, (*range(1, 91), 5), "", 0),
        (Forgets, (*range(1, 80), 5), "", 0),
        (Forgets, (*range(1, 80), 5), "--set reuses_prefixes=true --set reuse_slack=16", 1),
        (Sound, (*range(1, 80), 5), "--set reuses_prefixes=true --set reuse_slack=1", 0),
    ],
)
def test_an_endpoint_gets_the_weakest_promise_unless_that_is_raised(
    command, tiny_model_path, handler, second, settings, status
):
    kvcheck.save_case(in_turn(Request("a", tuple(range(1, 91))), Request("b", second)), "case.json")
    with serving(handler) as server:
        done = command(
            f"replay case.json --url {server.url} --model {tiny_model_path('llama')} --in-process {settings}"
        )
    assert (done.exit_code, "confirmed without kvcheck" in done.stdout) == (status, status == 1), done.output


def test_reuse_gives_each_conversations_share_and_the_options_that_help(command):
    done = command("reuse mamba2 --set n_ctx=160 --set n_resident=2 --html <r>.html")
    shares = dict(re.findall(r"(?m)^  (\S.*?)  +(\d+)%$", done.stdout))
    assert (done.exit_code, [*shares], shares["a chat that grows"]) == (0, [*CONVERSATIONS], "100")
    assert int(shares["two chats in turn"]) < 50
    assert re.search(r"With n_offloaded=64: .*two chats in turn \(100%\)", done.stdout)
    page = Path("<r>.html").read_text(encoding="utf-8")
    assert (page.count("<h2>"), page.count('class="turn"') > 30, "agent&#x27;s" in page) == (8, True, True)


def test_reuse_plays_against_an_endpoint_with_texts_that_it_has_not_seen(command):
    with serving(Sound) as server:
        done = command(f"reuse --url {server.url} --model tiny")
    shares = dict(re.findall(r"(?m)^  (\S.*?)  +(\d+)%$", done.stdout))
    assert (shares["a chat that grows"], shares["two chats in turn"]) == ("100", "0")
    assert "does not start this server" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--target engine", "has no prompt cache"),
        ("'mamba*'", "one model at a time"),
        ("--model a --like b", "only one"),
    ],
)
def test_reuse_refuses_what_it_cannot_measure(command, words, message):
    done = command(f"reuse {words}")
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_a_model_that_is_like_another_keeps_its_window(tmp_path):
    model = kvcheck.tiny_model("gemma3", window=1024)
    model.save(tmp_path / "real.gguf")
    model.save(tmp_path / "real")
    assert real_window(tmp_path / "real.gguf")["attention.sliding_window"] == 1024
    assert real_window(tmp_path / "real/config.json")["sliding_window"] == 1024
