import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import kvcheck
from kvcheck import CaseError, EngineTarget, format_case, load_case, parse_case

SAMPLE = Path(__file__).parents[1] / "samples" / "case-format-1.json"
TEXT = SAMPLE.read_text(encoding="utf-8")
QUICK = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@QUICK
@given(kvcheck.case_strategy(EngineTarget(), "gemma3"))
def test_a_drawn_case_survives_its_file(case):
    assert parse_case(format_case(case)) == case


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n").replace("64", "64.0"),
        TEXT.replace('"format": 1', '"format": "1"').replace("seq_", "SEQ_").replace('"op', '"Op'),
    ],
)
def test_a_file_means_the_same_however_it_is_saved(encoding, text, tmp_path):
    (path := tmp_path / "case.json").write_bytes(text.encode(encoding))
    assert load_case(path) == load_case(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format is 2"),
        ('"arch"', '"arc"', "unknown key 'arc'. Did you mean arch"),
        ("gemma3", "gema3", "Did you mean gemma3"),
        ('"window"', '"windows"', "unknown hyperparameter 'windows'"),
        ('"n_ctx": 64', '"n_ctx": 1e12', "n_ctx must be a whole number"),
        ('"kv_unified"', '"unified"', "unknown key 'unified'"),
        ('"seq_cp"', '"seq_copy"', "step 2: unknown operation 'seq_copy'. Did you mean seq_cp"),
        (', "dst": 1', "", 'step 2: seq_cp needs the key "dst"'),
        ('"delta": -1', '"delta": "-1"', 'step 4: "delta" must be a whole number'),
        ('"delta": -1', '"delta": -1, "Delta": 1', "given twice"),
        ('"seq": 2, "slot": 0', '"seq": 2, "slot": 3', "step 6 loads slot 3, which no earlier step saves"),
        ("[5, 6, 7, 8]", "[]", "step 1: the tokens of sequence 0 must be a list of one or more"),
        ('"2": [9]', '"two": [9]', "step 7: the keys of"),
        ('"src": 0,', '"src": 0', "line 4, column"),
        ('"dst": 1', '"dst": 1,', "no comma may follow the last item"),
        ('"src": 0,', '"src": 0, // the prompt', "it has no comments"),
        ('"arch"', '"strict": True, "arch"', "write true, false or null"),
        ('"ops": [', '"ops": [' + "0," * 100_000, "100,000 operations at most"),
        ("[5, 6", "[" + "5," * 100_000 + "6", "100,000 tokens at most"),
        ("[5, 6, 7, 8]", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_file_and_place(old, new, message, tmp_path):
    (path := tmp_path / "typed.json").write_text(TEXT.replace(old, new, 1), encoding="utf-8")
    with pytest.raises(CaseError, match=r"typed\.json: ") as raised:
        load_case(path)
    assert message in str(raised.value)


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


@settings(QUICK, max_examples=200)
@given(st.data())
def test_any_value_in_any_place_is_run_or_clearly_refused(data):
    case = json.loads(TEXT)
    parent, key = data.draw(st.sampled_from(list(places(case))))
    parent[key] = data.draw(st.sampled_from([None, True, -1, 0, 3, 2**31, 2**70, 0.5, "", "x", [], [[]], {}, {"0": 1}]))
    with contextlib.suppress(CaseError):
        assert kvcheck.replay(parse_case(json.dumps(case))).failure is None


def test_a_path_in_a_case_is_written_as_text(tiny_model_path):
    case = kvcheck.Case("llama", (), {"path": tiny_model_path("llama")})
    assert parse_case(format_case(case)) == case


def test_the_name_of_a_connector_keeps_its_capitals():
    options = kvcheck.ServerOptions(connector="Mine:Shelf", connector_config='{"Path": "A"}')
    case = kvcheck.Case("llama", (kvcheck.Request("a", (1,)),), context=options)
    assert parse_case(format_case(case)) == case
