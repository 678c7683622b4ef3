"""What names an architecture that was in the long tail before it was exact still means what it did."""

import json
from pathlib import Path

import pytest

import kvcheck
from kvcheck.findings.known import covers, load_known
from kvengine import Model

SPELLINGS = "deepseek_v32 gemma4 gemma4_text glm-dsa glm_moe_dsa kimi-linear kimi_linear qwen35 qwen3_5_text qwen3vl"
OPS = [{"op": "decode", "tokens": {"0": [1, 2, 3]}}, {"op": "seq_cp", "src": 0, "dst": 1}]


def stored(arch, **model):
    return kvcheck.parse_case(json.dumps({"format": 1, "arch": arch, "model": model, "ops": OPS}))


def assert_passes(target, case):
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.unsupported, outcome.tally.n_decodes) == (None, None, 5)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize(
    "arch", ["qwen35", "kimi-linear"]
)  # the engine reads the first one's file, and not the other's
def test_a_stored_case_and_the_file_made_for_it_still_run(arch, tmp_path):
    case = stored(arch, format="gguf")
    assert not isinstance(case.build_model(), Model)
    assert_passes("llama.cpp", case)
    case.build_model().save(path := tmp_path / "model.gguf")
    assert_passes("llama.cpp", stored(arch, path=str(path)))


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("arch", ["gemma4", "gemma4_text", "qwen3_5_text"])
def test_a_stored_case_keeps_the_model_type_of_transformers(arch):
    model = stored(arch, format="hf").build_model()
    assert (isinstance(model, Model), model.arch) == (False, arch)


@pytest.mark.needs("transformers")
def test_a_run_of_the_long_tail_model_keeps_the_model_type(command):
    done = command("run qwen3_5_text --target transformers --set format=hf --examples 1 --in-process --json r")
    assert done.exit_code == 0, done.output
    [result] = json.loads(Path("r").read_text())["results"]
    assert (result["arch"], result["oracle"]) == ("qwen3_5_text", "self-replay")


@pytest.mark.parametrize("arch", SPELLINGS.split())
def test_a_case_without_a_format_runs_on_the_exact_model(arch):
    assert isinstance(stored(arch, seed=3).build_model(), Model)
    assert_passes("engine", stored(arch, seed=3))


def test_a_known_entry_may_use_the_old_spelling_and_a_key_of_the_config(tmp_path):
    entry = '[[finding]]\ntarget = "engine"\nkind = "crash"\nreason = "r"\n'
    path = tmp_path / "known.toml"
    path.write_text(f'{entry}arch = "qwen3_5*"\n{entry}arch = "qwen35"\nwhen = {{ hidden_size = 32 }}')
    by_pattern, by_key = load_known(path)
    assert covers(by_pattern.archs, "qwen35")
    assert covers(by_key.archs, "qwen3_5_text")
