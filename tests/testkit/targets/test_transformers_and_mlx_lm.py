"""The two targets that drive a Python library by writing a program."""

import dataclasses
import importlib.util
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Kind, Status
from kvcheck.findings.known import load_known

ROOT = Path(__file__).parents[3]
TRANSFORMERS = pytest.param("transformers", marks=pytest.mark.needs("transformers"))
MLX = pytest.param("mlx-lm", marks=pytest.mark.needs("mlx-lm"))
both = pytest.mark.parametrize("name", [TRANSFORMERS, MLX])


def on(name, *values, label):
    return pytest.param(name, *values, marks=pytest.mark.needs(name), id=f"{name}-{label}")


def decode(**tokens):
    return {"op": "decode", "tokens": {seq[1:]: list(run) for seq, run in tokens.items()}}


def case_of(arch, ops, **context):
    return kvcheck.parse_case(json.dumps({"arch": arch, "context": context, "ops": ops}))


def write_reproducer(name, case, folder):
    target = kvcheck.load_target(name)
    outcome = kvcheck.replay(case, target)
    assert outcome.unsupported is None
    assert target.reproducer(case, outcome, folder) == "python reproduce.py"
    return outcome, folder / "reproduce.py"


START_AGAIN = [{"op": "clear"}, decode(s0=[4])]
EVERYTHING = [
    decode(s0=[5, 6, 7, 8, 9], s1=[10, 11]),
    decode(s0=[12], s1=[13]),
    {"op": "seq_cp", "src": 0, "dst": 1},
    decode(s1=[14, 15], s0=[16]),
    decode(s2=[17, 18, 19]),
    {"op": "seq_cp", "src": 2, "dst": 3},
    decode(s2=[20], s3=[21], s0=[22]),
    {"op": "save", "seq": 2},
    {"op": "seq_rm", "seq": 2, "p0": 2},
    {"op": "seq_cp", "src": 1, "dst": 3, "p1": 3},
    decode(s2=[23], s3=[24]),
    {"op": "load", "seq": 1},
    {"op": "seq_keep", "seq": 1},
    decode(s1=[25]),
    {"op": "clear"},
    decode(s0=[26, 27]),
]


@pytest.mark.parametrize(
    ("name", "context", "calls"),
    [
        on("transformers", {}, "DynamicCache attention_mask reorder_cache crop deepcopy reset", label="dynamic"),
        on("transformers", {"cache": "select"}, "batch_select_indices batch_repeat_interleave", label="select"),
        on("transformers", {"cache": "static", "flash_attn": True}, "StaticCache crop reset", label="static"),
        on("transformers", {"n_ubatch": 2, "n_rollback": 2}, "activate_past_recording", label="chunked"),
        on("mlx-lm", {"cache": "left", "n_ubatch": 2}, "pad_left finalize", label="left"),
        on("mlx-lm", {"max_kv_size": 32}, "max_kv_size", label="bounded"),
        on("mlx-lm", {}, "merge prepare finalize extract filter trim_prompt_cache load_prompt_cache", label="plain"),
        on("mlx-lm", {"cache": "batch"}, "extend filter deepcopy", label="batch"),
    ],
)
def test_operations_become_library_calls_and_a_passing_program_exits_cleanly(name, context, calls, tmp_path, capsys):
    outcome, program = write_reproducer(name, case_of("llama", EVERYTHING, **context), tmp_path)
    assert outcome.failure is None
    assert {step.status for step in outcome.steps} == {Status.ACCEPTED}
    assert {*calls.split(), "check"} <= set(re.findall(r"\w+", program.read_text()))
    runpy.run_path(str(program), run_name="__main__")
    assert "no fault shows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "context", "ops", "text"),
    [
        on("transformers", {"cache": "right"}, [decode(s0=[4], s1=[5, 6])], "[[1, 1, 1, 1, 0, 1", label="right"),
        on("transformers", {}, [{"op": "seq_rm", "seq": 0, "p0": 3}], ".crop(0)", label="crop of none"),
        on("mlx-lm", {}, [{"op": "seq_rm", "seq": 0, "p0": 3}], ", 0)", label="trim of none"),
        on("transformers", {"cache": "select", "kv_unified": False}, START_AGAIN, ".crop(-3)", label="crop of all"),
        on("mlx-lm", {"kv_unified": False}, START_AGAIN, "(cache1, 2)", label="trim of more"),
    ],
)
def test_the_rarer_ways_to_pad_and_to_crop_are_used(name, context, ops, text, tmp_path):
    outcome, program = write_reproducer(
        name, case_of("llama", [decode(s0=[1, 2, 3], s1=[1]), *ops], **context), tmp_path
    )
    assert (outcome.failure, {step.status for step in outcome.steps}) == (None, {Status.ACCEPTED})
    assert text in program.read_text()


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize("arch", ["qwen2", "llama"])  # the second makes its own cache, and so ignores the size
def test_single_tokens_past_max_kv_size_see_the_first_four_and_the_latest(arch):
    outcome = kvcheck.replay(case_of(arch, [decode(s0=range(1, 12))], max_kv_size=6, n_ubatch=1), "mlx-lm")
    assert (outcome.unsupported, outcome.failure, outcome.tally.n_decodes) == (None, None, 3)


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize(("arch", "memory"), [("afm7", "kv"), ("gear", "hybrid"), ("step3p5", "iswa")])
def test_a_model_that_only_mlx_lm_has_is_built_and_judged(arch, memory):
    case = dataclasses.replace(case_of(arch, [decode(s0=range(1, 12))]), model={"format": "mlx"})
    outcome = kvcheck.replay(case, "mlx-lm")
    assert (case.build_model().memory_spec.kind, outcome.failure, outcome.tally.n_decodes) == (memory, None, 3)


@pytest.mark.needs("mlx-lm")
def test_a_quantised_cache_is_really_quantised():
    case = case_of("llama", EVERYTHING, cache_type="q8_0")
    outcome = kvcheck.replay(kvcheck.Case("llama", case.ops, {"head_dim": 32}, case.context), "mlx-lm")
    assert outcome.failure is None
    assert outcome.tally.error > 1e-4


@both
def test_a_plain_cache_passes_the_fuzzer(name):
    assert kvcheck.check(name, "llama", examples=12).tally.n_decodes > 50


@pytest.mark.parametrize(
    ("name", "arch", "context", "statuses"),
    [
        on("transformers", "gemma3", {}, "refused refused", label="window"),
        on("transformers", "gemma3", {"n_rollback": 4}, "accepted refused", label="recorded window"),
        on("transformers", "gemma3", {"swa_full": True}, "accepted accepted", label="full window"),
        on("transformers", "gemma3", {"cache": "static", "n_rollback": 4}, "refused refused", label="static window"),
        on("transformers", "mamba2", {"n_rollback": 1}, "refused refused", label="shallow state"),
        on("transformers", "mamba2", {"n_rollback": 4}, "accepted refused", label="recorded state"),
        on("transformers", "deepseek32", {}, "accepted accepted", label="index keys"),
        on("transformers", "glm-dsa", {"cache": "static"}, "accepted accepted", label="static index keys"),
        on("mlx-lm", "gemma3", {}, "refused refused", label="window"),
        on("mlx-lm", "mamba2", {}, "refused refused", label="state"),
    ],
)
def test_a_rewind_is_made_only_where_the_library_allows_it(name, arch, context, statuses):
    rewinds = [{"op": "seq_rm", "seq": 0, "p0": p0} for p0 in (10, 9)]
    outcome = kvcheck.replay(case_of(arch, [decode(s0=range(1, 13)), *rewinds], **context), name)
    assert outcome.failure is None
    assert [step.status for step in outcome.steps[1:3]] == statuses.split()


@pytest.mark.needs("transformers")
def test_a_finished_row_that_is_cropped_to_its_padding_leaves_the_others_alone():
    ops = [decode(s1=[1], s0=[1, 2]), {"op": "seq_rm", "seq": 0, "p0": 1}]
    outcome = kvcheck.replay(case_of("llama", ops), "transformers")
    assert (outcome.failure, outcome.tally.n_decodes > 2) == (None, True)


@both
def test_what_the_library_has_no_call_for_is_not_sent(name):
    ops = [
        decode(s0=[1, 2, 3]),
        {"op": "seq_rm", "seq": 0, "p0": 1, "p1": 2},
        {"op": "seq_cp", "src": 0, "dst": 1, "p0": 1},
        {"op": "seq_add", "seq": 0, "delta": 1},
        decode(s0=[10**6]),
    ]
    outcome = kvcheck.replay(case_of("llama", ops), name)
    assert outcome.failure is None
    assert {step.status for step in outcome.steps[1:5]} == {Status.NOT_SENT}


@pytest.mark.parametrize(
    ("name", "method", "faulty"),
    [
        on("transformers", "transformers.cache_utils.DynamicLayer.crop", lambda self, n: None, label="crop"),
        on("mlx-lm", "mlx_lm.models.cache.KVCache.trim", lambda self, n: n, label="trim"),
    ],
)
def test_a_planted_fault_is_found_and_its_program_fails_only_while_it_is_there(name, method, faulty, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(method, faulty)
        with pytest.raises(kvcheck.CheckFailed) as failed:
            kvcheck.check(name, "llama", examples=40, n_seq_max=1, cache="default")
        assert len(failed.value.case.ops) <= 3
        _, program = write_reproducer(name, failed.value.case, tmp_path)
        with pytest.raises(AssertionError, match="the logits are off"):
            runpy.run_path(str(program), run_name="__main__")
    runpy.run_path(str(program), run_name="__main__")


@both
@pytest.mark.parametrize(
    "mistake",
    [
        lambda self, cache, n: cache.rows[9],
        lambda self, cache, n: self.program.run("cache99.crop(1)"),
        lambda self, cache, n: self.program.run(f"{cache.name}.no_such_call()"),
        lambda self, cache, n: self.program.run("copy.deepcopy(no_such_argument=1)"),
    ],
    ids=["index", "variable", "method", "argument"],
)
def test_a_mistake_of_the_adapter_is_no_finding(name, mistake, monkeypatch):
    session = kvcheck.load_target(name).open(kvcheck.tiny_model("llama"), kvcheck.ContextOptions())
    monkeypatch.setattr(type(session), "_rewind", mistake)
    with pytest.raises(kvcheck.UsageError, match="kvcheck's own adapter failed in seq_rm"):
        kvcheck.replay(case_of("llama", [decode(s0=[1, 2]), {"op": "seq_rm", "seq": 0, "p0": 1}]), name)


@both
def test_an_unknown_cache_is_rejected_with_the_choices(name):
    with pytest.raises(kvcheck.UsageError, match=r"unknown .* cache 'paged'.* default"):
        kvcheck.check(name, "llama", cache="paged")


@both
def test_a_number_format_that_the_library_lacks_is_skipped(name):
    assert kvcheck.replay(case_of("llama", [decode(s0=[1])], cache_type="f16"), name).unsupported


@pytest.mark.parametrize(("name", "extra"), [("transformers", "transformers"), ("mlx-lm", "mlx")])
def test_a_missing_library_names_the_command_that_installs_it(name, extra, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    with pytest.raises(kvcheck.UsageError, match=re.escape(f"pip install '.[{extra}]'")):
        kvcheck.load_target(name)


@pytest.mark.parametrize("name", ["transformers", "mlx-lm"])
def test_another_backend_is_rejected(name):
    with pytest.raises(kvcheck.UsageError, match="unknown backend 'cuda'"):
        kvcheck.load_target(name, backend="cuda")


def known_entries(name):
    """The findings are those of one version."""
    path = ROOT / "known" / f"{name}-{kvcheck.load_target(name).version}.toml"
    if not path.exists():
        pytest.skip(f"there is no {path.name}")
    return load_known(path)


FINDINGS = [
    on(name, path, label=path.stem)
    for name in ("transformers", "mlx-lm")
    for path in sorted((ROOT / "findings" / name).glob("*.json"))
]


@pytest.mark.parametrize(("name", "path"), FINDINGS)
def test_each_finding_still_fails_and_its_program_shows_it(name, path, tmp_path):
    entries, case = known_entries(name), kvcheck.load_case(path)
    outcome, program = write_reproducer(name, case, tmp_path)
    assert outcome.failure is not None
    assert any(entry.case == case and entry.pattern.fits(case, outcome) for entry in entries)
    if not outcome.failure.kind.has_program:
        return
    wording = {Kind.WRONG_LOGITS: "the logits are off by", Kind.WRONG_SHAPE: "the logits have the shape"}
    expected = wording.get(outcome.failure.kind) or outcome.failure.message.partition(": ")[2]
    with pytest.raises(Exception, match=re.escape(expected)):
        runpy.run_path(str(program), run_name="__main__")


@pytest.mark.parametrize(
    ("name", "finding"),
    [on("transformers", "reorder-then-crop", label="state"), on("mlx-lm", "rotating-mask", label="window")],
)
def test_a_reproducer_needs_nothing_but_the_library(name, finding, tmp_path):
    known_entries(name)
    _, program = write_reproducer(name, kvcheck.load_case(ROOT / "findings" / name / f"{finding}.json"), tmp_path)
    assert not re.search("kvcheck|kvengine", program.read_text())
    done = subprocess.run([sys.executable, "-I", program], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "AssertionError: the logits are off by" in done.stderr


@both
@pytest.mark.parametrize("faulty", [False, True])
def test_a_reproducer_is_a_pytest_test_too(name, faulty, tmp_path, pytester):
    known_entries(name)
    finding = (
        ROOT / "findings" / name / {"transformers": "reorder-then-crop.json", "mlx-lm": "rotating-mask.json"}[name]
    )
    case = kvcheck.load_case(finding) if faulty else case_of("llama", [decode(s0=[1, 2])])
    _, program = write_reproducer(name, case, tmp_path)
    result = pytester.runpytest_inprocess(program)
    result.assert_outcomes(passed=not faulty, failed=faulty)
    assert ("the logits are off by" in result.stdout.str()) == faulty


@pytest.mark.needs("transformers")
def test_a_static_cache_takes_the_masks_of_generate_with_alibi_too():
    outcome = kvcheck.replay(case_of("bloom", [decode(s0=[1], s1=[1, 2])], cache="static"), "transformers")
    assert (outcome.steps[0].status, outcome.failure) == (Status.ACCEPTED, None)


@pytest.mark.needs("transformers")
def test_a_model_whose_cache_does_not_follow_from_its_config_makes_its_own():
    case = dataclasses.replace(case_of("whisper", [decode(s0=[1, 2])]), model={"format": "hf"})
    outcome = kvcheck.replay(case, "transformers")
    assert (outcome.failure, outcome.tally.n_decodes) == (None, 3)


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize("arch", ["falcon-h1", "gemma3n", "gpt-oss", "granitehybrid", "mamba2"])
def test_a_rewritten_folder_computes_the_same_in_mlx_lm(arch):
    outcome = kvcheck.replay(case_of(arch, [decode(s0=range(1, 12))]), "mlx-lm")
    assert (outcome.unsupported, outcome.failure, outcome.tally.n_decodes) == (None, None, 3)


@both
def test_the_fuzzer_finds_a_fault_of_mamba_unaided(name):
    known_entries(name)
    (finding,) = kvcheck.find_faults(name, "mamba", examples=30, max_findings=1, n_ubatch=32, n_rollback=0).findings
    assert finding.failure.kind is Kind.WRONG_LOGITS
    assert len(finding.case.ops) <= 2


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="this system does not list a process's mappings")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("transformers", "mlx-lm")]
)
def test_no_deleted_model_file_stays_mapped(name):
    target = kvcheck.load_target(name)
    session = target.open(kvcheck.tiny_model("llama", 5), kvcheck.ContextOptions(cache=target.caches[0]))
    assert "model/model.safetensors (deleted)" not in Path("/proc/self/maps").read_text()
    del session
