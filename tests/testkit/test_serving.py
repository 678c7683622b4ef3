"""The serving level, on our own server."""

import dataclasses
import json
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Abort, Case, Kind, Request, SaveSlot, ServerOptions, Status, Token, Update, Wait
from kvcheck.cases.requests import in_turn
from kvcheck.ext import Drawn, options_of
from kvcheck.targets.server.target import ServerTarget
from tools.drawing import drawn_case
from tools.faults.planting import edited
from tools.prove_serving import FAULTS, SOURCE, count_requests, planted, shrunk

CHAT = (
    Request("a", (5, 6, 7, 8), 4),
    Wait(),
    Request("b", (9,), 20, after="a"),
    Request("c", (5, 6, 7, 8, 9), n=2),
    Abort("b", 3),
    Wait(),
)


def case_of(*ops, arch="llama", **options):
    return Case(arch, ops, context=ServerOptions(**options))


class Tampered(ServerTarget):
    """Each update passes through a function, which may drop it."""

    def __init__(self, change):
        super().__init__()
        self._change = change

    def start(self, model, options):
        server = super().start(model, options)
        step = server.step
        server.step = lambda: filter(None, map(self._change, step()))
        return server


def test_a_chat_reuses_its_earlier_turn_and_an_abort_touches_nothing_else():
    outcome = kvcheck.run_case("server", case_of(*CHAT))
    assert outcome.failure is None
    assert [each[:4] for each in outcome.served] == [("a", 4, 0, 4), ("b", 9, 7, 3), ("c", 5, 4, 1), ("full", 63, 0, 1)]


def test_a_run_passes_and_sees_every_event():
    result = kvcheck.check("server", "granitehybrid", examples=4, n_draft=2, n_offloaded=32, n_ctx=32)
    assert list(result.reached) == ["requests", "hits", "evictions", "preemptions", "restores", "rejected drafts"]
    assert all(result.reached.values())


def test_a_run_without_a_hit_is_inconclusive():
    with pytest.raises(kvcheck.Inconclusive, match="hits"):
        kvcheck.check(Tampered(lambda update: dataclasses.replace(update, reused=0)), "llama", examples=1, length=4)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda u: dataclasses.replace(u, reused=2), Kind.WRONG_REUSE, "reused 2 tokens, where it may reuse 0"),
        (lambda u: dataclasses.replace(u, ended=True), Kind.WRONG_SHAPE, "asked for 4 tokens, and got 1"),
        (lambda u: Update(u.id, u.tokens * 3), Kind.WRONG_SHAPE, "asked for 4 tokens, and got 6"),
        (lambda u: Update(u.id, refusal="busy"), Kind.WRONG_REFUSAL, "a fits, but was refused: busy"),
        (lambda u: dataclasses.replace(u, tokens=[Token(200)]), Kind.WRONG_LOGITS, "token 1 of request a"),
        (lambda u: dataclasses.replace(u, tokens=[Token(1, float("nan"))]), Kind.WRONG_LOGITS, "off by inf"),
        (lambda u: None if u.id == "full" else u, Kind.HANG, "nothing was answered"),
    ],
)
def test_each_clause_of_the_contract_is_held(change, kind, words):
    failure = kvcheck.run_case(Tampered(change), case_of(*CHAT[:2])).failure
    assert failure.kind is kind
    assert words in failure.message


def test_a_request_longer_than_the_context_may_be_refused():
    outcome = kvcheck.run_case("server", case_of(Request("a", (1,) * 20, 5), n_ctx=24))
    assert outcome.failure is None
    assert outcome.served[0].n_generated == 0


def test_what_a_server_lacks_is_not_sent():
    steps = kvcheck.run_case("server", case_of(Request("a", (1,), slot=0), Abort("a"), SaveSlot(0, 0))).steps[:3]
    assert [step.status for step in steps] == [Status.NOT_SENT] * 3
    assert steps[0].note == "the server takes no slot"


def test_a_server_can_be_judged_by_its_own_uncached_answers():
    case = dataclasses.replace(case_of(*CHAT), self_replay=True)
    assert kvcheck.run_case("server", case).failure is None
    assert kvcheck.run_case(planted(FAULTS["filed-with-the-last-token"]), case).failure.kind is Kind.WRONG_LOGITS


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("filed-with-the-last-token", "Request b was answered from request a's first"),
        ("rejected-drafts-stay", "as a rejected draft would be"),
        ("salt-is-ignored", "where it may reuse 0"),
    ],
)
def test_a_planted_fault_is_caught_shrunk_to_requests_in_turn_and_explained(name, words):
    finding = shrunk(planted(FAULTS[name]), "llama", 0, mtp=False)  # its rejected drafts fill the pool first
    assert count_requests(finding.case) <= 3
    assert in_turn(finding.case.ops) == finding.case.ops
    assert words in f"{finding.failure.message} {finding.failure.explanation}"
    assert kvcheck.run_case("server", finding.case).failure is None  # so the edit is to blame


def test_every_fault_still_applies_to_the_source():
    for fault in FAULTS.values():
        compile(edited((SOURCE / fault.file).read_text(encoding="utf-8"), fault), fault.name, "exec")
    assert {fault.kind.partition(":")[0] for fault in FAULTS.values()} == {f"S{n}" for n in range(1, 15)}


UNSALTED = planted(FAULTS["salt-is-ignored"])


def test_a_finding_is_reported_and_once_known_the_rest_of_its_case_is_checked(command):
    run = f"run llama --target {__name__}:UNSALTED --in-process --examples 4"
    first = command(f"{run} --write-known known.toml --html report.html --json report.json --junit report.xml")
    assert first.exit_code == 1
    assert "= reused" in first.output
    assert '<span class="cell held">reused</span>' in Path("report.html").read_text(encoding="utf-8")
    assert "wrong reuse" in Path("report.xml").read_text(encoding="utf-8")
    assert json.loads(Path("report.json").read_text(encoding="utf-8"))["findings"][0]["kind"] == "wrong reuse"
    second = command(f"{run} --known known.toml")
    assert (second.exit_code, "met 1 known finding" in second.output) == (0, True)


def refusing(words):
    return Tampered(lambda update: Update(update.id, refusal=words) if update.reused else update)


NO_ROOM, NO_TRIM = refusing("no room for 12 tokens"), refusing("cannot trim")


def test_a_known_refusal_does_not_excuse_one_in_other_words(command):
    run = "run llama --in-process --examples 2 --length 4 --target"
    command(f"{run} {__name__}:NO_ROOM --write-known known.toml")
    assert 'message = "no room for*tokens"' in Path("known.toml").read_text(encoding="utf-8")
    other = command(f"{run} {__name__}:NO_TRIM --known known.toml")
    assert (other.exit_code, "cannot trim" in other.output) == (1, True)


def test_a_server_with_other_arithmetic_and_no_uncached_answers_is_skipped_for_that_reason():
    class Foreign(Tampered):
        def features(self, model, options):
            return dataclasses.replace(super().features(model, options), fields=(), shares_arithmetic=False)

    target = Foreign(lambda update: dataclasses.replace(update, tokens=[Token(t.id, -99.0) for t in update.tokens]))
    assert "computes this model differently" in kvcheck.run_case(target, case_of(*CHAT[:2])).unsupported


def test_drawn_cases_survive_their_files():
    for index in range(20):
        case = drawn_case(ServerTarget(), "gemma3", 0, index)
        assert kvcheck.parse_case(kvcheck.format_case(case)) == case


A = {"op": "request", "id": "a", "prompt": [1]}


@pytest.mark.parametrize(
    ("ops", "context", "words"),
    [
        ([A, A], {}, "step 2 uses the id 'a' a second time"),
        ([A | {"after": "z"}], {}, "comes after 'z', which is no earlier request"),
        ([A | {"prompt": []}], {}, 'needs a "prompt" or "after"'),
        ([A | {"prompt": [288]}], {}, "request a has token 288; the last is 287"),
        ([A | {"max_tokens": 0}], {}, '"max_tokens" must be a whole number from 1'),
        ([A, {"op": "restore_slot", "slot": 0, "file": 1}], {}, "restores file 1, which no earlier step saves"),
        ([A, {"op": "clear"}], {}, "either requests to a server or calls of a library"),
        ([{"op": "clear"}], {}, "server is a server, and clear is a call of a library"),
        ([A], {"blocksize": 2}, "Did you mean block_size"),
        ([A], {"block_size": 0}, "block_size must be a whole number from 1"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(command, ops, context, words):
    Path("case.json").write_text(json.dumps({"arch": "llama", "context": context, "ops": ops}), encoding="utf-8")
    result = command("replay case.json --target server --in-process")
    assert (result.exit_code, words in " ".join(result.output.split())) == (2, True), result.output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("replay case.json --target engine", "the target is no server"),
        ("run --target openai", "needs the --url"),
        ("run --target openai --url localhost", "must start with http://"),
        ("run --target server --url http://localhost", "needs --target openai"),
    ],
)
def test_bad_use_is_refused_with_its_cause(command, line, words):
    kvcheck.save_case(case_of(*CHAT), "case.json")
    result = command(f"{line} --in-process")
    assert (result.exit_code, words in result.output) == (2, True), result.output


def test_an_option_may_be_set_to_a_value_that_is_never_drawn():
    class Reserved(ServerTarget):
        def options(self, model):
            return {**super().options(model), "mood": Drawn(("calm", "calm")).or_set_to("wild")}

        def features(self, model, options):
            return super().features(model, {name: options[name] for name in options.keys() - {"mood"}})

    assert all("mood" not in drawn_case(Reserved(), "llama", 0, i).context.changed() for i in range(12))
    assert options_of(Reserved(), case_of(Request("a", (1,)), mood="wild"))["mood"] == "wild"
    with pytest.raises(kvcheck.UsageError, match="mild"):
        options_of(Reserved(), case_of(Request("a", (1,)), mood="mild"))
