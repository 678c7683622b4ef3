"""What names an architecture that was in the long tail before it was exact still means what it did."""

import json

import pytest

import kvcheck
from kvcheck.findings.known import load_known
from kvengine import Model

GGUF = ["gemma4", "glm-dsa", "kimi-linear", "qwen35", "qwen3vl"]
HF = ["deepseek_v32", "gemma4", "gemma4_text", "glm_moe_dsa", "kimi_linear", "qwen3_5", "qwen3_5_text"]
OPS = [{"op": "decode", "tokens": {"0": [1, 2, 3]}}, {"op": "seq_cp", "src": 0, "dst": 1}]


def stored(arch, **model):
    return kvcheck.parse_case(json.dumps({"format": 1, "arch": arch, "model": model, "ops": OPS}))


def assert_passes(target, case):
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.unsupported, outcome.tally.n_decodes) == (None, None, 5)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize("arch", GGUF)
def test_a_stored_case_and_the_file_made_for_it_still_run(arch, tmp_path):
    case = stored(arch, format="gguf")
    assert not isinstance(case.build_model(), Model)
    assert_passes("llama.cpp", case)
    case.build_model().save(path := tmp_path / "model.gguf")
    assert_passes("llama.cpp", stored(arch, path=str(path)))


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("arch", HF)
def test_a_stored_case_keeps_the_model_type_of_transformers(arch):
    model = stored(arch, format="hf").build_model()
    assert (isinstance(model, Model), model.arch) == (False, arch)


@pytest.mark.needs("transformers")
def test_a_run_with_a_key_of_the_config_keeps_the_model_type(command):
    done = command(
        "run qwen3_5_text --target transformers --set intermediate_size=24 --examples 1 --in-process --json r"
    )
    assert done.exit_code == 0, done.output
    with open("r") as report:
        [result] = json.load(report)["results"]
    assert (result["arch"], result["oracle"]) == ("qwen3_5_text", "self-replay")


@pytest.mark.parametrize("arch", sorted({*GGUF, *HF}))
def test_a_case_without_a_format_runs_on_the_exact_model(arch):
    assert isinstance(stored(arch, seed=3).build_model(), Model)
    assert_passes("engine", stored(arch, seed=3))


def test_a_known_entry_may_use_the_old_spelling_and_a_key_of_the_config(tmp_path):
    entry = 'target = "engine"\narch = "qwen3_5*"\nkind = "crash"\nreason = "r"\nwhen = { intermediate_size = 24 }'
    (path := tmp_path / "known.toml").write_text("[[finding]]\n" + entry.replace("qwen3_5*", "qwen35"))
    assert load_known(path)[0].is_for(kvcheck.EngineTarget(), "qwen3_5_text")
    path.write_text("[[finding]]\n" + entry.rpartition("\n")[0])
    assert load_known(path)[0].is_for(kvcheck.EngineTarget(), "qwen35")
