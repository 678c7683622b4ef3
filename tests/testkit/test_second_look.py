"""Rows that rounding hides from the oracle are judged again, against the target itself."""

import dataclasses

import pytest

import kvcheck
from kvcheck import Case, ContextOptions, Decode, EngineTarget, Feed, Load, Save, SeqAdd, SeqCp, SeqRm
from kvcheck.cases.outcome import Occasion

TEXT = tuple(37 * i % 251 for i in range(60))
EDITS = SeqCp(0, 1), Save(0), SeqRm(0, 50), Load(2), SeqRm(2, 5, 9), SeqAdd(2, -4, 9)


def case_of(*edits, arch="llama", **options):
    return Case(arch, (Decode((Feed((0,), TEXT),)), *edits), {"head_dim": 32}, ContextOptions(**options))


class LosesATokenInACopy(EngineTarget):
    def open(self, model, options):
        session = super().open(model, options)
        copy = session.seq_cp
        session.seq_cp = lambda src, dst, *span: (copy(src, dst, *span), session.seq_rm(dst, 20, 21))
        return session


class Undeclared(EngineTarget):
    def capabilities(self, model, options):
        return dataclasses.replace(super().capabilities(model, options), arithmetic=kvcheck.Arithmetic())


class WithoutASecondLook(Undeclared, LosesATokenInACopy):
    pass


def off_by_a_little(is_off):
    """As a key that has tipped into the next step would make it. `is_off` is given a batch and the options."""

    class Tipping(EngineTarget):
        def open(self, model, options):
            session = super().open(model, options)
            decode = session.decode
            session.decode = lambda batch: decode(batch) * (1.04 if is_off(batch, options) else 1)
            return session

    return Tipping()


def test_copies_restores_rewinds_and_a_shift_agree_with_their_own_routes():
    outcome = kvcheck.run_case("engine", case_of(*EDITS, cache_type="q8_0"))
    assert outcome.failure is None
    assert {each: n for each, n in outcome.checks.items() if each.check == "routes"} == {Occasion("routes"): 66}


def test_one_lost_token_of_sixty_shows_in_q8_0_and_only_so():
    case = case_of(SeqCp(0, 1), cache_type="q8_0")
    assert kvcheck.run_case(WithoutASecondLook(), case).failure is None
    failure = kvcheck.run_case(LosesATokenInACopy(), case).failure
    assert (failure.kind, failure.seq, failure.by_own_route) == ("wrong logits", 1, True)


def test_a_run_says_what_rounding_would_hide_from_a_target_without_one(command):
    done = command(
        f"run granitehybrid --examples 1 --length 2 --set cache_type=q8_0 --target {__name__}:Undeclared --in-process"
    )
    assert "with a cache of q8_0, rounding would hide a shift by one too many" in done.output


def test_a_difference_that_hangs_on_the_tokens_is_no_fault():
    target = off_by_a_little(lambda batch, options: options.n_seq_max == 4 and batch.tokens[0] == 1)
    assert kvcheck.run_case(target, case_of(SeqCp(0, 1), cache_type="q8_0")).failure is None


def test_a_difference_that_any_other_batching_makes_is_no_fault_and_no_evidence():
    target = off_by_a_little(lambda batch, options: options.n_seq_max > 1)
    outcome = kvcheck.run_case(target, case_of(cache_type="q8_0"))
    assert outcome.failure is None
    assert outcome.checks[Occasion("routes")] == 0


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_near_ties_of_sparse_attention_are_judged(cache_type):
    case = dataclasses.replace(case_of(*EDITS, arch="deepseek32", cache_type=cache_type), model={})
    outcome = kvcheck.run_case("engine", case)
    assert (outcome.failure, outcome.tally.n_near_ties) == (None, 0)
    assert outcome.checks[Occasion("routes")] > 30


@pytest.mark.parametrize("options", [{"cache_type": "q4_0"}, {"cache_type_v": "f16"}], ids=str)
def test_a_type_that_the_target_does_not_draw_is_not_run(options):
    assert "the target has no cache_type" in kvcheck.run_case("engine", case_of(**options)).unsupported


def hits_of_a_coarse_server(send):
    """Our own server, said to have a cache of q4_0. `send` may change a query that uses the cache."""

    class Coarse(type(kvcheck.load_target("server"))):
        def features(self, model, options):
            coarse = {"cache_type": "q4_0", "arithmetic": kvcheck.Arithmetic(rounds_alone=True)}
            return dataclasses.replace(super().features(model, options), **coarse)

        def start(self, model, options):
            server = super().start(model, options)
            sound = server.send
            server.send = lambda query: sound(send(query) if query.cache else query)
            return server

    text = tuple(range(1, 18))
    ops = kvcheck.Request("a", text), kvcheck.Wait(), kvcheck.Request("b", (*text, 50)), kvcheck.Wait()
    return kvcheck.run_case(Coarse(), kvcheck.Case("llama", ops, context=kvcheck.ServerOptions()))


def with_another_fourth_token(query):
    return dataclasses.replace(query, prompt=(*query.prompt[:3], 127, *query.prompt[4:]))


def test_one_wrong_token_in_a_server_s_hit_shows_in_q4_0():
    failure = hits_of_a_coarse_server(with_another_fourth_token).failure
    assert (failure.kind, failure.request, failure.by_own_route) == ("wrong logits", "b", True)


@pytest.mark.parametrize(
    "send",
    [lambda query: query, lambda query: with_another_fourth_token(query) if query.prompt[0] == 1 else query],
    ids=["sound", "it hangs on the tokens"],
)
def test_a_server_s_hit_that_does_not_always_differ_is_judged_and_passes(send):
    outcome = hits_of_a_coarse_server(send)
    assert outcome.failure is None
    assert [(each.obstacle, n) for each, n in outcome.checks.items() if each.check == "routes"] == [("", 1)]
