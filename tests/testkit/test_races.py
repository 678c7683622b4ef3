"""Known findings that do not show every time."""

from dataclasses import replace

import pytest

import kvcheck
from kvcheck import Case, Decode, Feed, Request, ServerOptions
from kvcheck.targets.server.target import ServerTarget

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


class LuckyOnce(ServerTarget):
    """It answers each fork from another prompt, but for one."""

    def __init__(self, lucky: int = 0):
        self._n_left = lucky

    def start(self, model, options):
        server = super().start(model, options)
        send = server.send

        def send_another(query):
            self._n_left -= query.n > 1
            send(replace(query, prompt=(9, 8)) if query.n > 1 and self._n_left else query)

        server.send = send_another
        return server


@pytest.mark.parametrize(
    ("lucky", "more"),
    [(1, 'case = "case.json"'), (2, 'explanation = "wrong state"')],
    ids=["its own case passes once", "it does not come again to be explained"],
)
def test_an_entry_whose_requests_race_is_not_undone_by_one_pass(command, tmp_path, lucky, more):
    ops = (Request("a", (1, 2)), Request("b", (3, 4), n=2))
    kvcheck.save_case(Case("llama", ops, context=ServerOptions()), "case.json")
    entry = KNOWN.replace("engine", "server").replace("flaky = true", f'ops = ["forked request"]\n{more}')
    (tmp_path / "known.toml").write_text(entry, encoding="utf-8")
    done = command(
        f"replay case.json --target {__name__}:LuckyOnce --with lucky={lucky} --in-process --known known.toml"
    )
    assert (done.exit_code, "known, met in 1 case: A race." in done.output) == (0, True), done.output
