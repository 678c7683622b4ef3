import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from kvcheck import ContextOptions, UsageError, find_faults
from kvcheck.findings.known import load_known
from tests.testkit import adapters

SAMPLE = Path(__file__).parents[1] / "samples" / "known-format-1.toml"
TEXT = SAMPLE.read_text(encoding="utf-8")


def search(target, text, folder, arch="llama"):
    (path := folder / "known.toml").write_text(text, encoding="utf-8")
    return find_faults(target, arch, examples=19, known=path)


def test_a_known_finding_is_excused_and_the_rest_of_its_case_is_checked(tmp_path):
    result = search(adapters.DivideDoesNothingRight(), TEXT, tmp_path)
    assert result.verdict == "passed"
    assert sum(result.known.values()) > 0


def test_a_known_entry_does_not_hide_another_fault_of_the_same_kind(tmp_path):
    result = search(adapters.WrongAfterCopyToo(), TEXT, tmp_path)
    assert [finding.pattern.ops for finding in result.findings] == [("seq_cp",)]


def test_an_entry_that_no_longer_occurs_is_reported_and_excuses_nothing(tmp_path):
    result = search(adapters.Fixed(), TEXT, tmp_path)
    assert ([entry.reason for entry in result.gone], result.known) == (["A divide spoils the logits."], {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"faulty"', '"other"'),
        ('"1.*"', '"2.*"'),
        ('["llama", "gemma*"]', '"mamba2"'),
        ("wrong logits", "crash"),
        ('"f32", ', ""),
        ("reason =", 'reached = "256+ tokens"\nreason ='),
        ("reason =", 'explanation = "wrong rotation"\nreason ='),
    ],
)
def test_an_entry_excuses_only_what_it_names(old, new, tmp_path):
    assert search(adapters.DivideDoesNothingRight(), TEXT.replace(old, new, 1), tmp_path).verdict == "failed"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_means_the_same_however_it_is_saved(encoding, tmp_path):
    text = TEXT.replace("kind", "Kind").replace("wrong logits", "Wrong Logits").replace("\n", "\r\n")
    (path := tmp_path / "known.toml").write_bytes(text.encode(encoding))
    assert [vars(entry) for entry in load_known(path)] == [vars(entry) for entry in load_known(SAMPLE)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format is 2"),
        ("[[finding]]", "[finding]", "double brackets"),
        ("reason =", "reasons =", "finding 1: unknown key 'reasons'. Did you mean reason"),
        ("A divide spoils the logits.", "", 'finding 1: it needs "reason"'),
        ('["seq_div"]', '["seq_divide"]', "Did you mean seq_div"),
        ('"wrong logits"', '"wrong"', "unknown kind"),
        ('"1.*"', "1.5", '"version" must be text in quotes'),
        ('"faulty"', "faulty", "line 5"),
        ('"f32"', '"fp32"', "Did you mean f32"),
        ("cache_type =", 'kv_unified = "true", cache_type =', "Write kv_unified = true, without quotes"),
        ("cache_type =", 'rope_scaling = "yran", cache_type =', "yarn"),
        ('"llama"', '"lama"', "unknown architecture 'lama'. Did you mean llama"),
        ('["llama", "gemma*"]', '"llama, gemma3"', 'arch = ["llama", "gemma3"]'),
        ('"faulty"', '"llama-cpp"', "Did you mean llama.cpp"),
        ("reason =", 'reached = "hole"\nreason =', "Did you mean holes"),
        ("reason =", 'explanation = "rotation"\nreason =', "Did you mean wrong rotation"),
        ("reason =", "rate = 30\nreason =", "a share of the cases"),
        ("cache_type =", "cache_typ =", "unknown option or hyperparameter 'cache_typ'"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_place(old, new, message, tmp_path):
    with pytest.raises(UsageError, match=r"known\.toml: ") as raised:
        search("engine", TEXT.replace(old, new, 1), tmp_path)
    assert message in str(raised.value)


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    line=st.integers(0, 10),
    value=st.sampled_from(["1", "true", "[]", "[[]]", "{}", '""', "{a={}}", "1979-05-27", '["a", 1]']),
)
def test_any_value_for_any_key_is_read_or_clearly_refused(line, value, tmp_path):
    lines = TEXT.splitlines()
    lines[line] = f"{lines[line].partition('=')[0]} = {value}"
    (path := tmp_path / "known.toml").write_text("\n".join(lines), encoding="utf-8")
    with contextlib.suppress(UsageError):
        assert len(load_known(path)) == 1


def test_an_entry_that_is_met_far_more_often_than_its_rate_excuses_no_more(tmp_path):
    entry = (
        '[[finding]]\ntarget = "faulty"\narch = "*"\nkind = "wrong shape"\nbatching = "multi-token"\nreason = "Rare."\n'
    )
    assert search(adapters.DropsARow(), entry, tmp_path).too_common == []
    result = search(adapters.DropsARow(), f"{entry}rate = 0.05", tmp_path)
    assert [each.reason for each in result.too_common] == ["Rare."]
    assert any(finding.pattern.batching == "multi-token" for finding in result.findings)


class OddlyNamed(adapters.TwoFaults):
    name, version = "My Engine", '2.0 [Build "7"] ?'


def test_what_was_written_matches_whatever_the_version_is_called(command):
    line = f"run llama --examples 20 --in-process --target {__name__}:OddlyNamed"
    assert command(f"{line} --write-known known.toml").exit_code == 1
    assert 'explanation = ["unexplained"]' in Path("known.toml").read_text()
    assert command(f"{line} --known known.toml").exit_code == 0


def test_a_replay_of_a_known_finding_shows_the_case_that_was_given(command):
    Path("case.json").write_text(json.dumps({"arch": "llama", "ops": [{"op": "decode", "tokens": {"0": [1] * 99}}]}))
    line = "replay case.json --in-process --target tests.testkit.adapters:DropsARow"
    entry = 'target = "faulty"\narch = "*"\nkind = "wrong shape"\nbatching = "multi-token"\nreason = "One row."'
    Path("known.toml").write_text(f"[[finding]]\n{entry}")
    done = command(f"{line} --known known.toml")
    assert (done.exit_code, re.findall(r"decode seq.*", done.output)) == (0, ["decode seq=0 99 tokens  <- fails"])


@pytest.mark.parametrize(("n_ctx", "applies"), [(256, False), (257, True)])
def test_an_entry_can_name_a_threshold(n_ctx, applies, tmp_path):
    (path := tmp_path / "known.toml").write_text(TEXT.replace("when = {", 'when = { n_ctx = ">256",'), encoding="utf-8")
    [entry] = load_known(path)
    assert entry.pattern.occurs_in(replace(entry.case, context=ContextOptions(n_ctx=n_ctx))) == applies
