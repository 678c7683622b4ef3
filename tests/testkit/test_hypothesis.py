"""The strategies, the checker and the state machine, as a user of Hypothesis meets them."""

import pytest
from hypothesis import HealthCheck, Phase, example, find, given, settings, strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

import kvcheck
from kvcheck import Case, Checker, Decode, Feed, SeqDiv, SeqRm, Status, StepFailed
from kvcheck.strategies import cases, operations
from tests.testkit import adapters

QUICK = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=set(Phase) - {Phase.explain},
)
PROMPT = Decode((Feed((0,), (1, 2, 3)),))


def divides(case):
    return any(isinstance(op, SeqDiv) for op in case.ops)


def test_hypothesis_shrinks_a_case_to_what_it_needs():
    case = find(cases("engine", "gemma3"), divides, settings=QUICK)
    assert (len(case.ops) <= 3, case.model) == (True, {})


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
def test_the_longest_cases_fit_hypothesis():
    assert find(
        cases("engine", "llama", length=1000),
        lambda case: len(case.ops) > 400,
        settings=settings(QUICK, phases=[Phase.generate]),
    )


def test_an_example_is_run_and_a_failure_comes_back_from_the_database():
    seen, database = [], InMemoryExampleDatabase()

    @example(Case("llama", (PROMPT,)))
    @given(kvcheck.case_strategy("engine", "llama", length=4))
    @settings(QUICK, derandomize=False, database=database, max_examples=1000)
    def never_divides(case):
        seen.append(case)
        assert not divides(case)

    for _ in range(2):
        smallest, seen[:] = seen[-1:], []
        with pytest.raises(AssertionError):
            never_divides()
    assert seen[:2] == [Case("llama", (PROMPT,)), *smallest]


def test_a_checker_judges_each_step_and_says_what_became_of_it():
    with Checker("engine", "gemma3", window=2, n_ctx=8) as checker:
        assert checker.step(PROMPT).status is Status.ACCEPTED
        assert checker.step(SeqRm(9)).status is Status.REFUSED
        assert checker.history.seqs[0].next_pos == checker.session.bounds(0)[1] + 1 == 3
    assert (checker.case.ops, checker.tally.n_decodes) == ((PROMPT, SeqRm(9)), 3)


def test_a_checker_probes_at_the_end_and_its_failure_replays():
    checker = Checker(adapters.DivideDoesNothingRight, "llama")
    checker.step(PROMPT)
    checker.step(SeqDiv(0, 2))
    with pytest.raises(StepFailed, match="wrong logits") as raised:
        checker.close()
    assert kvcheck.replay(raised.value.case, adapters.DivideDoesNothingRight).failure == raised.value.failure


@settings(QUICK, max_examples=10)
@given(st.data())
def test_drawn_operations_are_ones_that_the_target_has(data):
    with Checker(adapters.Quirky, "llama") as checker:
        assert {checker.step(data.draw(operations(checker))).op.name for _ in range(8)} == {"decode"}


def test_the_machine_prints_a_fault_as_a_short_program():
    class Machine(kvcheck.MemoryMachine):
        target, fixed = adapters.DivideDoesNothingRight, {"n_layer": 1}

    with pytest.raises(StepFailed) as raised:
        run_state_machine_as_test(Machine, settings=settings(QUICK, stateful_step_count=8))
    assert len(raised.value.case.ops) <= 3
    assert "state.move(ops=[SeqDiv(" in "".join(raised.value.__notes__)


def test_a_users_own_rules_and_invariants_run_beside_the_moves():
    class Machine(kvcheck.MemoryMachine):
        @initialize()
        def prompt(self):
            self.checker.step(PROMPT)

        @rule()
        def forget(self):
            self.checker.step(kvcheck.Clear())

        @invariant()
        def never_empty(self):
            assert self.checker.history.live(), "my own invariant"

    with pytest.raises(AssertionError, match="my own invariant"):
        run_state_machine_as_test(Machine, settings=settings(QUICK, stateful_step_count=3))
