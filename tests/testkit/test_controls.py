"""A pass needs evidence: each way to be green on a broken engine is closed."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Token, Update, Wait, find_faults
from kvcheck.ext import Completion, Slots
from tests.testkit import adapters, strangers
from tests.testkit.strangers import Server, result_of, with_tokens

NARROW = {"arch": "gemma3", "ops": [{"op": "request", "id": "a", "prompt": [5, 6, 7, 8], "max_tokens": 3}]}
KNOWN = Path(__file__).parents[2] / "known"


def known_file(tmp_path, target, kind, more=""):
    text = f'[[finding]]\ntarget = "{target}"\narch = "*"\nkind = "{kind}"\nreason = "It is so."\n{more}'
    (path := tmp_path / "known.toml").write_text(text, encoding="utf-8")
    return path


def narrowed(model, window):
    return kvcheck.tiny_model(model.arch, **dataclasses.asdict(model.hparams) | {"window": window})


@pytest.mark.parametrize("stranger", strangers.UNSOUND, ids=lambda each: each.__name__)
def test_an_unsound_stranger_does_not_pass(stranger):
    assert result_of(stranger, examples=12, length=8).verdict in ("failed", "inconclusive")


@pytest.mark.parametrize("stranger", strangers.ODD, ids=lambda each: each.__name__)
def test_a_sound_stranger_with_odd_ways_passes(stranger):
    assert result_of(stranger, examples=3, length=8).verdict == "passed"


@pytest.mark.parametrize(("target", "n_controls"), [("engine", 4), ("server", 3)])
def test_every_control_is_caught_on_a_sound_target(target, n_controls):
    fixed = {"cache_type": "f32"} if target == "engine" else {}
    result = kvcheck.check(target, "llama", examples=3, length=8, n_ctx=64, **fixed)
    assert list(result.controls["f32"].values()) == ["caught"] * n_controls


def test_zeroed_values_are_a_finding_and_no_other_arithmetic():
    result = result_of(strangers.ZeroesValues, examples=2)
    assert (result.verdict, result.other_arithmetic) == ("failed", {})


class NarrowServer(Server):
    def start(self, model, options):
        return super().start(narrowed(model, 2), options)


def test_a_narrow_window_is_a_finding_that_names_the_window(command):
    Path("case.json").write_text(json.dumps(NARROW), encoding="utf-8")
    done = command(f"replay case.json --target {__name__}:NarrowServer --in-process --bisect")
    assert (done.exit_code, "a window of 2, not 8" in done.output) == (1, True), done.output


def test_other_arithmetic_is_a_finding_where_the_baseline_agrees_with_the_oracle(tmp_path):
    new = adapters.OtherArithmetic()
    [finding] = find_faults(new, "llama", baseline=adapters.Opaque(), examples=1, max_findings=1).findings
    kvcheck.save_case(finding.case, tmp_path / "case.json")
    assert kvcheck.replay(tmp_path / "case.json", new).failure.kind is Kind.WRONG_LOGITS
    assert find_faults(new, "llama", baseline=new, examples=2, length=4).verdict == "passed"


def test_a_size_is_no_named_setting():
    class WideHeadsLoseValues(strangers.Memory):
        def after_step(self, past, engine):
            if engine.hp.head_dim == 32:
                strangers.ZeroesValues.after_step(self, past, engine)

    assert result_of(WideHeadsLoseValues, examples=1, head_dim=32).verdict == "failed"


@pytest.mark.parametrize("when", [lambda update: True, lambda update: update.reused], ids=["always", "after a hit"])
def test_a_server_that_gives_no_logprobs_does_not_pass(when):
    class Silent(Server):
        def changed(self, update, query):
            return with_tokens(update, lambda token: Token(token.id)) if when(update) else update

    with pytest.raises(kvcheck.Inconclusive, match=r"logits judged \d+ of \d+, as the server gave no logprob"):
        kvcheck.check(Silent(), "llama", examples=2, length=8)


def test_a_hit_that_was_not_judged_is_no_hit():
    class Silent(Server):
        def changed(self, update, query):
            return with_tokens(update, lambda token: Token(token.id)) if update.reused else update

    case = Case("llama", (Request("a", (1,) * 9), Wait(), Request("b", (1,) * 9)), context=ServerOptions())
    assert [kvcheck.run_case(target, case).counts["hits"] for target in (Server(), Silent())] == [1, 0]


class Worker:
    """A scheduler that computes each request whole, and says that it has reused whatever it may."""

    name = "worker"

    def __init__(self, token=lambda completion, at: completion.tokens[at]):
        self._token = token

    def options(self, model):
        return {}

    def features(self, model, options):
        return kvcheck.Features(capacity=32, as_worker=True)

    def start(self, model, options):
        self._slots, self._updates, self._prompts = Slots(), [], set()
        return self

    def send(self, query):
        completion, places = Completion(query), range(query.length)
        self._slots.write(places, completion, 0)
        self._slots.expect(places, completion)
        tokens = [Token(self._token(completion, at)) for at in places[len(query.prompt) :]]
        self._updates.append(Update(query.id, tokens, reused=int(query.prompt[0] in self._prompts), ended=True))
        self._prompts.add(query.prompt[0])

    def step(self):
        updates, self._updates = self._updates, []
        return updates

    def counts(self):
        return self._slots.counts()

    def abort(self, id):
        pass

    def close(self):
        pass


def test_a_worker_is_held_to_the_tokens_that_its_text_leads_to():
    assert find_faults(Worker(), "llama", examples=3).verdict == "passed"
    [finding] = find_faults(Worker(lambda completion, at: 5), "llama", examples=3, max_findings=1).findings
    assert finding.failure.kind == "wrong tokens"


def test_a_server_that_is_not_fresh_may_not_claim_a_text_that_nobody_has_sent():
    class Boastful(Server):
        changes = {"fresh": False}  # noqa: RUF012

        def changed(self, update, query):
            return dataclasses.replace(update, reused=len(query.prompt) - 1 if query.cache else 0)

    [finding] = result_of(Boastful, examples=1, length=2).findings
    assert (finding.failure.kind, finding.failure.request) == ("wrong reuse", "new")


class LacksF16(adapters.Fixed):
    def open(self, model, options):
        if options.cache_type == "f16":
            raise kvcheck.Unsupported("no context")
        return super().open(model, options)


class HidesF16(LacksF16):
    def capabilities(self, model, options):
        usual = super().capabilities(model, options)
        return dataclasses.replace(usual, options={**usual.options, "cache_type": ("f32",)})


class HidesKeep(adapters.Fixed):
    def capabilities(self, model, options):
        usual = super().capabilities(model, options)
        return dataclasses.replace(usual, ops=[name for name in usual.ops if name != "seq_keep"])


@pytest.mark.parametrize(
    ("new", "needs"), [(LacksF16, {"cache_type": "f16"}), (HidesF16, {"cache_type": "f16"}), (HidesKeep, {})]
)
def test_what_only_the_baseline_can_run_is_a_finding(new, needs):
    [finding] = find_faults(new(), "llama", baseline=adapters.Fixed(), examples=20, length=6, max_findings=1).findings
    assert (finding.failure.kind, finding.pattern.when) == ("lost support", needs)


class OffAfterDivide(adapters.Faulty):
    def __init__(self, first, later):
        super().__init__()
        self._errors = first, later

    def damage(self, session):
        decode, divide, errors = session.decode, session.seq_div, []
        session.seq_div = lambda *arguments: errors.extend(self._errors) or divide(*arguments)
        session.decode = lambda batch: decode(batch) * (1 + (errors.pop(0) if errors else 0))


@pytest.mark.parametrize(("errors", "verdict"), [((2, 2), "failed"), ((1e-4, 2), "failed"), ((2e-4, 2e-4), "passed")])
def test_a_small_error_of_the_baseline_hides_no_large_one(errors, verdict):
    new, old = OffAfterDivide(*errors), OffAfterDivide(1e-4, 1e-4)
    assert find_faults(new, "llama", baseline=old, examples=12, max_findings=1, cache_type="f32").verdict == verdict


@pytest.mark.parametrize(
    ("target", "kind", "more"),
    [
        ("engine", "wrong logits", ""),
        ("engine", "wrong logits", 'ops = "seq_cp"'),
        ("server", "wrong logits", 'reached = "hits"'),
    ],
)
def test_a_known_entry_that_would_excuse_a_control_is_named(tmp_path, target, kind, more):
    with pytest.raises(kvcheck.Inconclusive, match="known finding 1 would excuse another fault too"):
        kvcheck.check(target, "llama", examples=3, length=8, known=known_file(tmp_path, target, kind, more))


class CutsDrafts(Server):
    def start(self, model, options):
        self._drafts = options["n_draft"]
        return super().start(model, options)

    def sent(self, query):
        return dataclasses.replace(query, max_tokens=1) if self._drafts == 3 and len(query.prompt) > 2 else query


def test_a_wide_entry_for_some_options_counts_against_a_run_once_it_has_excused_something(tmp_path):
    known = known_file(tmp_path, "server", "wrong shape", "when = { n_draft = 3 }")
    assert result_of(Server, examples=12, length=4, known=known).verdict == "passed"
    with pytest.raises(kvcheck.Inconclusive, match="known finding 1 would excuse another fault too"):
        kvcheck.check(CutsDrafts(), "llama", examples=12, length=4, known=known)


def test_the_entry_for_drafts_does_not_excuse_a_server_that_cuts_every_answer(tmp_path):
    class Curt(Server):
        def sent(self, query):
            return dataclasses.replace(query, max_tokens=1)

    known = known_file(tmp_path, "server", "wrong shape", 'reached = "nearly full context"')
    assert result_of(Curt, examples=2, length=6, known=known).verdict == "failed"


@pytest.mark.parametrize(("state", "words"), [("hitz", "Did you mean hits"), ("holes", "unknown state 'holes'")])
def test_a_state_that_the_server_does_not_have_is_refused(tmp_path, state, words):
    with pytest.raises(kvcheck.UsageError, match=words):
        find_faults("server", "llama", known=known_file(tmp_path, "server", "crash", f'reached = "{state}"'))


@pytest.mark.needs("transformers")
def test_a_known_entry_covers_every_architecture_with_its_cause(command):
    case = {"arch": "qwen3_5_moe", "context": {"n_rollback": 4, "cache": "static", "flash_attn": True}}
    Path("case.json").write_text(json.dumps(case | {"ops": [{"op": "decode", "tokens": {"0": [1]}}]}))
    done = command(f"replay case.json --target transformers --in-process --known {KNOWN}/transformers-5.27.1.toml")
    assert (done.exit_code, "known, met in 1 case: While recording" in done.output) == (0, True)


class NarrowMemory(adapters.Opaque):
    def __init__(self, window):
        super().__init__()
        self._window = window

    def open(self, model, options):
        return super().open(narrowed(model, self._window), options)


@pytest.mark.parametrize(("window", "words"), [(7, "too narrow"), (9, "too wide")])
def test_self_replay_sees_a_window_that_is_off_by_one(window, words):
    result = find_faults(NarrowMemory(window), "gemma3", examples=1, length=2, self_replay=True, max_findings=1)
    assert [words in finding.failure.message for finding in result.findings] == [True]


def test_self_replay_sees_a_servers_wrong_window_and_passes_a_right_one():
    wrong, right = (find_faults(t(), "gemma3", examples=1, length=6, self_replay=True) for t in (NarrowServer, Server))
    assert ([finding.failure.kind for finding in wrong.findings], right.findings) == (["wrong window"], [])
    assert right.checks["window", ""] == 1


def test_a_mechanism_that_never_acted_is_named(command):
    output = command("run gemma3 --set window=5000 --examples 1 --length 2 --in-process").output
    assert "the window of 5000 never acted, and so was not checked" in output


@pytest.mark.needs("transformers")
def test_a_tiny_deepseek_v4_drops_keys(tiny_model_path):
    config = json.loads((tiny_model_path("deepseek_v4", format="hf") / "config.json").read_text(encoding="utf-8"))
    assert config["index_topk"] == 4


def test_a_declared_rounding_is_believed_only_as_far_as_it_shows():
    class SlightlyWrongHits(Server):
        changes = {"arithmetic": kvcheck.Arithmetic("q8_0")}  # noqa: RUF012

        def changed(self, update, query):
            off = 1e-3 if update.reused else 0
            return with_tokens(update, lambda token: token._replace(top=tuple(np.add(token.top, off))))

    [finding] = result_of(SlightlyWrongHits, examples=2, length=8).findings
    assert finding.failure.allowed < 1e-4


def test_a_run_is_not_resumed_once_its_engine_has_changed(command, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "resumed", raising=False)
    Path("resumed.py").write_text(
        "import kvcheck\nclass Target(kvcheck.EngineTarget):\n"
        "    def open(self, *arguments):\n        import inner\n        return super().open(*arguments)"
    )
    Path("inner.py").write_text("")
    known = known_file(tmp_path, "engine", "crash", 'reached = ["holes", "rewind", "shared cells", "full cache"]')
    line = f"run llama --target resumed:Target --examples 2 --length 2 --jobs 1 --resume --known {known}"
    assert [command(line).exit_code for _ in range(2)] == [0, 0]
    Path("inner.py").write_text("raise RuntimeError")
    done = command(line)
    assert (done.exit_code, "inner.py has changed" in done.stderr) == (2, True)


def test_what_names_a_run_does_not_depend_on_the_order_of_a_set(tmp_path):
    known = known_file(tmp_path, "engine", "crash", 'reached = ["holes", "rewind", "shared cells", "full cache"]')
    line = f"-m kvcheck run llama --examples 1 --length 2 --in-process --resume --known {known}"
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, *line.split()], cwd=tmp_path, env=environment, capture_output=True, check=True)


@pytest.mark.parametrize("flags", ["--set n_ctx=32", "--length 3", "--examples 4", "--self-replay", "--strict"])
def test_shards_of_different_runs_are_not_merged(command, flags):
    line = "run llama --examples 2 --length 2 --in-process"
    command(f"{line} --shard 1/2 --json 1.json")
    command(f"{line} --shard 2/2 --json 2.json {flags}")
    done = command("merge 1.json 2.json")
    assert (done.exit_code, "shards of different runs" in done.stderr) == (2, True)
