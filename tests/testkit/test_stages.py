"""The catalogue, the short cases and the drawn ones; and a run's time."""

import dataclasses
import itertools
import json
import time
from pathlib import Path

import pytest

import kvcheck
from kvcheck import EngineTarget, Refused
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.search.loop import Search
from kvcheck.search.options import SearchOptions, Stage
from kvcheck.targets.server.target import ServerTarget
from kvcheck.workers.pool import Pool
from tests.testkit import adapters
from tools import catalogue
from tools.faults.planting import read_faults
from tools.prove_serving import planted

ROOT = Path(__file__).parents[2]
FAULT = """
title = "Dividing spoils the keys"
cause = "A sign is wrong."
versions = ["0.9"]
case = '{"arch": "qwen2", "ops": [{"op": "decode", "tokens": {"0": [1, 2]}}, {"op": "seq_div", "seq": 0, "d": 2}]}'

[[pattern]]
kind = "wrong logits"
ops = ["seq_div"]
"""
KNOWN = '[[finding]]\ntarget = "faulty"\narch = "*"\nkind = "wrong logits"\nops = ["seq_div"]\nreason = "Divide."'


class Relapsed(adapters.DivideDoesNothingRight):
    @property
    def catalogue(self):
        return Path("faults").absolute()


class Cured(Relapsed):
    def damage(self, session):
        pass


class AllWrong(Relapsed):
    def damage(self, session):
        decode = session.decode
        session.decode = lambda batch: decode(batch) * 2


class Few(EngineTarget):
    """Three operations, so that a test can afford all its short cases."""

    name, version = "faulty", "1.0"

    def capabilities(self, model, options):
        return kvcheck.Capabilities(ops=("decode", "seq_cp", "seq_rm", "seq_div"), shares_arithmetic=True)


class WrongAfterOnePair(Few):
    """Only if a division comes right after a removal."""

    def open(self, model, options):
        session, calls = super().open(model, options), []
        decode, remove, divide = session.decode, session.seq_rm, session.seq_div

        def spoilt(batch):
            factor = 1.5 if calls[-2:] == ["remove", "divide"] else 1
            calls.clear()
            return decode(batch) * factor

        session.seq_rm = lambda *arguments: (remove(*arguments), calls.append("remove" if arguments[1] else ""))
        session.seq_div = lambda *arguments: (divide(*arguments), calls.append("divide"))
        session.decode = spoilt
        return session


class WrongInBatches(Few):
    """In any batch of two sequences, as the prepared states have. And it removes one token too few from the middle."""

    def open(self, model, options):
        session = super().open(model, options)
        decode, remove = session.decode, session.seq_rm
        session.decode = lambda batch: decode(batch) * (1.5 if len(set(batch.seqs)) > 1 else 1)
        session.seq_rm = lambda seq, p0, p1: remove(seq, p0, 2 if (p0, p1) == (1, 3) else p1)
        return session


class Slow(adapters.Faulty):
    isolated = True

    def damage(self, session):
        """Its first failure comes at once, and every try at shrinking that takes a minute."""
        if Path("failed").exists():
            time.sleep(60)

        def refuse(batch):
            Path("failed").touch()
            raise Refused("full")

        session.decode = refuse


@pytest.fixture
def run(command):
    Path("faults").mkdir()
    Path("faults/divide-spoils.toml").write_text(FAULT, encoding="utf-8")

    def run(target, words):
        done = command(f"run {words} --target {__name__}:{target} --in-process --json r.json")
        return done, json.loads(Path("r.json").read_text(encoding="utf-8"))

    return run


def test_a_fault_that_comes_back_is_caught_at_once_whatever_its_architecture(run):
    done, report = run("Relapsed", "--stages catalogue")
    [finding] = report["findings"]
    assert (done.exit_code, finding["archs"], finding["catalogued"]["name"]) == (1, ["qwen2"], "divide-spoils")
    assert "The catalogue has it as divide-spoils: Dividing spoils the keys. A sign is wrong." in done.stdout


def test_a_drawn_finding_is_named_by_the_catalogue(run):
    _, report = run("Relapsed", "llama --examples 10")
    assert [finding["catalogued"]["title"] for finding in report["findings"]] == ["Dividing spoils the keys"]
    assert report["results"][0]["catalogue"] == {}


def test_another_fault_that_its_case_runs_into_does_not_get_its_name(run):
    _, report = run("AllWrong", "qwen2 --stages catalogue")
    assert [(len(each["case"]["ops"]), each["catalogued"]) for each in report["findings"]] == [(1, None)]


def test_a_catalogued_fault_is_excused_only_on_request(run):
    Path("known.toml").write_text(KNOWN, encoding="utf-8")
    done, report = run("Relapsed", "qwen2 --examples 5 --known known.toml")
    assert (done.exit_code, report["results"][0]["catalogue"]) == (0, {"divide-spoils": "known"})


@pytest.mark.usefixtures("run")
def test_the_catalogue_tells_what_a_change_has_fixed():
    result = kvcheck.find_faults(Cured(), "qwen2", baseline=Relapsed(), stages=["catalogue"])
    assert (result.verdict, [each.catalogued.name for each in result.fixed]) == ("passed", ["divide-spoils"])


def test_a_mistake_in_a_catalogue_names_its_file(run, command):
    Path("faults/divide-spoils.toml").write_text(FAULT.replace('seq_div"]', 'divide"]'), encoding="utf-8")
    done = command(f"run --target {__name__}:Relapsed --in-process")
    assert (done.exit_code, "divide-spoils.toml: unknown operation 'divide'" in done.stderr) == (2, True)


def test_the_lists_of_faults_and_the_known_files_are_those_of_the_catalogue():
    """`tools/run catalogue` writes them."""
    paths = [path for folder in catalogue.FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths} == catalogue.files()


@pytest.mark.parametrize(("name", "arch"), [("engine", "granitehybrid"), ("engine", "qwen3vl"), ("server", "gemma3")])
def test_the_short_cases_have_every_ordered_pair_of_their_main_forms(name, arch):
    target = kvcheck.load_target(name)
    level = level_of(target)
    tours = level.tours(target, level.survey(target, Recipe(arch)).blank, {})
    pairs = {leg for tour in tours if len(tour.legs[0]) == 2 for leg, _ in level.lay_out(target, tour).ends}
    forms = {form for pair in pairs for form in pair}
    assert len(forms) >= 10
    assert pairs == set(itertools.product(forms, repeat=2))


def test_a_fault_of_one_ordered_pair_is_caught_whatever_the_seed():
    found = [kvcheck.find_faults(WrongAfterOnePair(), "llama", quick=True, seed=seed) for seed in (0, 7)]
    assert [finding.pattern.ops for finding in found[0].findings] == [("seq_rm", "seq_div")]
    assert found[0].findings[0].case == found[1].findings[0].case
    assert found[0].n_drawn == 0


def test_the_short_cases_go_on_past_one_that_fails():
    sound, faulty = (kvcheck.find_faults(each(), "llama", quick=True).short for each in (Few, WrongAfterOnePair))
    assert (faulty.n_alone, faulty.n_pairs, sound.n_failed) == (sound.n_alone, sound.n_pairs, 0)
    assert 0 < faulty.n_failed <= 3


@pytest.mark.usefixtures("command")
def test_a_known_fault_of_every_batch_takes_no_steps_out_of_other_short_cases():
    entry = '[[finding]]\ntarget = "faulty"\narch = "*"\nkind = "wrong logits"\nreason = "Known."\n{}\n'
    needs = ('batching = "multi-sequence"', 'ops = ["seq_rm"]')
    Path("known.toml").write_text("".join(map(entry.format, needs)), encoding="utf-8")
    result = kvcheck.find_faults(WrongInBatches(), "llama", quick=True, known="known.toml")
    assert (result.findings, min(result.known.values()) > 0) == ([], True)
    assert result.reached["rewind"] >= result.short.n_tours
    assert result.short.n_failed > result.short.n_pairs / 2


def test_a_target_that_cannot_remove_gets_its_short_cases_in_fresh_contexts():
    class TwoCalls(Few):
        def capabilities(self, model, options):
            return dataclasses.replace(super().capabilities(model, options), ops=("decode", "seq_cp"))

    result = kvcheck.check(TwoCalls(), "llama", quick=True)
    assert (sorted(result.short.paired_forms), result.short.n_pairs) == (["a batch for two", "copy"], 4)


def test_shards_share_out_the_short_cases():
    whole, *parts = (kvcheck.find_faults(Few(), "llama", quick=True, shard=each) for each in ((1, 1), (1, 2), (2, 2)))
    joined = parts[0].joined(parts[1]).short
    assert (joined.n_alone, joined.n_pairs) == (whole.short.n_alone, whole.short.n_pairs)


def test_a_request_goes_on_from_an_aborted_answer():
    target = planted(read_faults("serving.toml")["aborted-answer-is-filed-with-its-last-token"])
    [finding] = kvcheck.find_faults(target, "llama", quick=True, max_findings=1).findings
    assert finding.pattern.ops == ("abort",)


def test_a_run_that_is_smaller_than_usual_says_that_it_left_out_the_short_cases(command):
    assert "llama: the short cases were left out" in command("run llama --examples 2 --in-process").stdout


@pytest.mark.parametrize(("words", "has_pairs"), [("", False), ("--examples 3", True)])
def test_a_slow_server_gets_pairs_only_in_a_larger_run_and_the_report_says_so(command, monkeypatch, words, has_pairs):
    features = ServerTarget.features
    monkeypatch.setattr(ServerTarget, "examples", 2, raising=False)
    monkeypatch.setattr(ServerTarget, "features", lambda *given: dataclasses.replace(features(*given), is_slow=True))
    report = command(f"run llama --target server --stages short --in-process {words}").stdout
    assert ("each ordered pair" in report, "the short cases had no pairs" in report) == (has_pairs, not has_pairs)


@pytest.mark.parametrize("words", ["--stages first", "--stages ''", "--quick --stages drawn"])
def test_stages_that_make_no_sense_are_refused(command, words):
    done = command(f"run llama {words}")
    assert (done.exit_code, "stage" in done.stderr) == (2, True)


def test_the_end_of_the_time_stops_a_case_and_reports_what_is_unshrunk(command, monkeypatch):
    monkeypatch.setattr("kvcheck.search.timing._LEAST", 6)
    done = command(f"run llama --target {__name__}:Slow --time 1 --stages drawn --jobs 1 --timeout 600")
    assert (done.exit_code, "The run ended before it was shrunk and replayed." in done.stdout) == (1, True)
    assert list(Path("kvcheck-findings").glob("*/issue.md"))


def test_a_run_goes_on_in_the_middle_of_its_short_cases():
    whole, result = kvcheck.find_faults(Few(), "llama", quick=True), kvcheck.Result("llama")
    for n_tours in (2, None):
        with Pool(Few()) as pool:
            search = Search(pool, Recipe("llama"), SearchOptions(stages=(Stage.SHORT,)), result=result.resumed())
            assert [*itertools.islice(search.steps(), n_tours)]
        result = search.result
        assert result.is_cut_short == bool(n_tours)
    assert (result.short, result.tally.n_ops) == (whole.short, whole.tally.n_ops)


def test_shards_merge_though_only_one_has_a_catalogued_fault(run, command):
    for shard in (1, 2):
        run("Cured", f"--examples 2 --length 2 --shard {shard}/2")
        Path("r.json").rename(f"{shard}.json")
    done = command("merge 1.json 2.json")
    assert (done.exit_code, "1 fault found in this engine before: 1 not there" in done.stdout) == (0, True)
