import pytest

import kvcheck
import kvengine
from kvcheck import Case, Decode, Feed, Kind, Load, Save, SeqAdd, SeqCp, SeqDiv, SeqRm

PROMPT = Decode((Feed((0,), (5, 6, 7, 8, 9, 10)),))


class Wrapped:
    """The engine, with some calls replaced. It has no bounds, so only logits can give a fault away."""

    name = "wrapped"

    def __init__(self, rules=(), **calls):
        self.calls, self.rules, self.opened = calls, rules, []

    def capabilities(self, model, options):
        return kvcheck.Capabilities(preconditions=self.rules)

    def open(self, model, options):
        self.opened.append(WrappedSession(kvcheck.EngineTarget().open(model, options), self.calls))
        return self.opened[-1]


class WrappedSession:
    def __init__(self, inner, calls):
        self.inner, self.calls, self.log, self.closed = inner, calls, [], False

    def __getattr__(self, name):
        if name == "bounds" or not (name in self.calls or hasattr(self.inner, name)):
            raise AttributeError(name)

        def call(*arguments):
            self.log.append((name, arguments))
            return self.calls[name](self, *arguments) if name in self.calls else getattr(self.inner, name)(*arguments)

        return call

    def close(self):
        self.closed = True


def run(target, *ops, arch="llama", **model):
    return kvcheck.run_case(target, Case(arch, ops, model, self_replay=True))


def lossy(name, when=lambda session: True):
    """The call also loses the sequence's first token."""

    def call(session, seq, *arguments):
        getattr(session.inner, name)(seq, *arguments)
        if when(session):
            session.inner.seq_rm(seq, None, session.inner.bounds(seq)[0] + 1)

    return {name: call}


@pytest.mark.parametrize(
    ("arch", "fixed"), [("llama", {}), ("llama", {"n_layer": 1}), ("gemma3", {}), ("mamba2", {}), ("granitehybrid", {})]
)
def test_the_engine_raises_no_alarm(arch, fixed):
    result = kvcheck.find_faults("engine", arch, self_replay=True, examples=15, **fixed)
    assert (result.oracle, result.verdict, dict(result.unsupported)) == ("self-replay", "passed", {})


def second_in_a_row(session):
    return [name for name, _ in session.log[-2:]] == ["seq_add", "seq_add"]


@pytest.mark.parametrize(
    ("calls", "ops", "model"),
    [
        pytest.param(lossy("seq_add"), [SeqAdd(0, 3)], {}, id="whole shift"),
        pytest.param(lossy("seq_add", second_in_a_row), [SeqAdd(0, 1, 3), SeqAdd(0, 2, 3)], {}, id="unflushed shift"),
        pytest.param(lossy("seq_div"), [SeqDiv(0, 2)], {}, id="divide"),
        pytest.param(lossy("seq_rm"), [SeqRm(0, 4)], {}, id="rewind"),
        pytest.param(lossy("seq_rm"), [SeqRm(0, 2, 3), SeqAdd(0, -1, 3)], {"n_layer": 1}, id="one layer"),
        pytest.param(lossy("seq_cp"), [SeqCp(0, 1)], {}, id="copy"),
        pytest.param(lossy("load"), [Save(0), Load(1)], {}, id="load"),
    ],
)
def test_a_fault_that_a_plain_replay_would_repeat_is_seen(calls, ops, model):
    assert run(Wrapped(), PROMPT, *ops, **model).failure is None
    assert run(Wrapped(**calls), PROMPT, *ops, **model).failure.kind is Kind.WRONG_LOGITS


def test_a_model_without_attention_is_replayed_without_edits():
    target = Wrapped()
    assert run(target, PROMPT, SeqRm(0, 2, 3), SeqAdd(0, -1, 3), arch="mamba2").failure is None
    assert {name for session in target.opened[1:] for name, _ in session.log} == {"decode"}


def test_forward_is_the_reference_where_the_target_has_it():
    def forward(session, tokens):
        context = kvengine.Context(kvcheck.tiny_model("llama", seed=1))
        return context.decode(kvengine.Batch.of({0: tokens}))

    assert run(Wrapped(forward=forward), PROMPT, seed=1).failure is None
    assert run(Wrapped(forward=forward), PROMPT, seed=2).failure.kind is Kind.WRONG_LOGITS


@pytest.mark.parametrize("forward", [lambda session, tokens: 1 / 0, lambda session, tokens: [[0.0]]])
def test_a_reference_that_fails_skips_the_case(forward):
    outcome = run(Wrapped(forward=forward), PROMPT)
    assert outcome.failure is None
    assert "self-replay has no reference" in outcome.unsupported


def test_the_reference_stays_inside_the_preconditions():
    no_head_shift = kvcheck.Rule("only tails move", lambda history, op, verdict: isinstance(op, SeqAdd) and not op.p0)
    target = Wrapped([no_head_shift])
    outcome = run(target, PROMPT, SeqRm(0, 2, 3), SeqAdd(0, -1, 3))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    starts = [arguments[1] for session in target.opened for name, arguments in session.log if name == "seq_add"]
    assert starts == [3, 3]


def test_a_long_history_is_continued_and_every_session_is_closed():
    target = Wrapped()
    assert run(target, Decode((Feed((0,), (7,) * 100),)), *[Decode((Feed((0,), (3,)),))] * 50).failure is None
    own, *replayed = (sum(len(arguments[0].tokens) for _, arguments in session.log) for session in target.opened)
    assert sum(replayed) == own
    assert all(session.closed for session in target.opened)
