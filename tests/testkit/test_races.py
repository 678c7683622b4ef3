"""A known finding that is flaky excuses wrong logits only if they do not come again."""

import pytest

import kvcheck
from kvcheck import Case, Decode, Feed

KNOWN = '[[finding]]\ntarget = "engine"\narch = "*"\nkind = "wrong logits"\nflaky = true\nreason = "A race."\n'


class WrongAtFirst(kvcheck.EngineTarget):
    def __init__(self, n_wrong: int = 0):
        super().__init__()
        self._n_left = n_wrong

    def open(self, model, options):
        session = super().open(model, options)
        decode, factor = session.decode, 2 if self._n_left > 0 else 1
        session.decode = lambda batch: factor * decode(batch)
        self._n_left -= 1
        return session


@pytest.mark.parametrize(("n_wrong", "status"), [(1, 0), (1000, 1)])
def test_a_race_is_excused_and_a_steady_fault_is_not(command, tmp_path, n_wrong, status):
    (tmp_path / "known.toml").write_text(KNOWN, encoding="utf-8")
    kvcheck.save_case(Case("llama", (Decode((Feed((0,), (1, 2)),)),)), "case.json")
    target = f"--target {__name__}:WrongAtFirst --with n_wrong={n_wrong} --in-process"
    done = command(f"replay case.json {target} --known known.toml")
    assert done.exit_code == status
    assert ("known, met in 1 case: A race." in done.output) == (status == 0)
