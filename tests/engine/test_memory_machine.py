"""Each kind of memory against the oracle, under Hypothesis's state machine."""

import pytest
from hypothesis import settings
from hypothesis.stateful import invariant, run_state_machine_as_test

import kvcheck


@pytest.mark.parametrize("name", ["llama", "gemma3", "mamba2", "granitehybrid"])
def test_every_step_agrees_with_the_oracle(name, backend):
    tallies = []

    class Machine(kvcheck.MemoryMachine):
        target, arch = kvcheck.EngineTarget(backend), name

        @invariant()
        def count(self):
            tallies.append(self.checker.tally)

    run_state_machine_as_test(
        Machine,
        settings=settings(
            Machine.TestCase.settings, max_examples=10, stateful_step_count=15, derandomize=True, database=None
        ),
    )
    assert max(tally.n_decodes for tally in tallies) > 4
