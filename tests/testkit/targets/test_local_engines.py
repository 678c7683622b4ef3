"""OpenVINO GenAI, mistral.rs and ONNX Runtime GenAI. `ci/local-engines` runs each one's tests in its environment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Request, ServerOptions, Wait

ROOT = Path(__file__).parents[3]
ENGINES = ("openvino", "mistral.rs", "onnxruntime")
TURNS = (Request("a", tuple(range(40)), 3), Wait(), Request("b", (7,), 3, after="a"), Request("c", (1, 2), 2, n=2))
EDITS = [
    {"op": "decode", "tokens": {"0": [1, 2, 3], "1": [4]}},
    {"op": "decode", "tokens": {"0": [5], "1": [6]}},
    {"op": "seq_rm", "seq": 0, "p0": 2},
    {"op": "decode", "tokens": {"0": [257, 259]}},
    {"op": "clear"},
    {"op": "decode", "tokens": {"1": [7, 8]}},
]
"""A padded batch, a step of it, a rewind, the padding and stop tokens as text, and a generator that is used again."""


def on(name, *more, **keywords):
    return pytest.param(name, *more, marks=pytest.mark.needs(name), **keywords)


@pytest.mark.parametrize("name", [on("openvino"), on("mistral.rs")])
def test_a_second_turn_is_a_hit_and_is_right(name):
    outcome = kvcheck.run_case(name, Case("llama", TURNS, context=ServerOptions()))
    assert (outcome.failure, outcome.unsupported, outcome.counts["hits"]) == (None, None, 1)
    assert outcome.tally.n_decodes == 3 + 3 + 2 * 2 + 1


@pytest.mark.needs("openvino")
def test_openvino_counts_no_hit_without_its_prefix_cache():
    outcome = kvcheck.run_case("openvino", Case("llama", TURNS, context=ServerOptions(enable_prefix_caching=False)))
    assert (outcome.failure, outcome.unsupported, outcome.counts["hits"]) == (None, None, 0)


@pytest.mark.needs("openvino")
def test_openvino_is_not_blamed_for_what_an_export_lacks():
    """It has no cap on the scores, and no more positions than a table of them."""
    target = kvcheck.load_target("openvino")

    def features(model):
        return target.features(model, {name: values[0] for name, values in target.options(model).items()})

    assert features(kvcheck.tiny_model("gpt2", n_ctx_train=64)).capacity == 64
    case = Case("gemma2", TURNS[:1], features(kvcheck.tiny_model("gemma2")).hparams, ServerOptions())
    outcome = kvcheck.run_case(target, case)
    assert (outcome.failure, outcome.unsupported) == (None, None)


@pytest.mark.parametrize(
    ("name", "arch"), [on("mistral.rs", arch) for arch in ("gemma2", "gemma3", "phi3", "qwen3moe")]
)
def test_a_config_has_every_field_that_the_engine_needs(name, arch):
    case = Case(arch, (Request("a", (0, 32, 32, 200, 259), 2),), context=ServerOptions())
    outcome = kvcheck.run_case(name, case)
    assert (outcome.failure, outcome.unsupported, outcome.tally.n_decodes) == (None, None, 3)


@pytest.mark.needs("onnxruntime")
@pytest.mark.parametrize(("cache", "scaling"), [("default", "none"), ("growing", "yarn")])
def test_onnxruntime_appends_rewinds_and_batches(cache, scaling):
    case = {"arch": "llama", "model": {"rope_scaling": scaling}, "context": {"cache": cache}, "ops": EDITS}
    outcome = kvcheck.run_case("onnxruntime", kvcheck.parse_case(json.dumps(case)))
    assert (outcome.failure, outcome.unsupported, outcome.sent) == (None, None, outcome.steps)


@pytest.mark.parametrize(
    ("name", "arch", "reason"),
    [
        on("openvino", "mamba2", "custom or unsupported architecture"),
        on("mistral.rs", "mamba2", "Unsupported Hugging Face Transformers"),
        on("mistral.rs", "deepseek2", "shape mismatch in matmul"),
        on("onnxruntime", "mamba2", "not currently supported"),
    ],
)
def test_a_model_that_the_engine_lacks_is_skipped_with_its_reason(command, name, arch, reason):
    done = command(f"run {arch} --target {name} --examples 1 --in-process")
    assert (done.exit_code, reason in done.stderr) == (2, True), done.output


@pytest.mark.parametrize(
    ("name", "program"),
    [
        on("openvino", "import openvino_genai as g; g.LLMPipeline('out', 'CPU').generate('Hi', max_new_tokens=2)"),
        on("onnxruntime", "import onnxruntime_genai as g; assert len(g.Tokenizer(g.Model('out')).encode('Hi')) == 2"),
    ],
    ids=["openvino", "onnxruntime"],
)
def test_make_writes_a_model_that_the_engine_loads_alone(command, name, program):
    assert command(f"make llama -o out --set format={name}").exit_code == 0
    subprocess.run([sys.executable, "-c", program], check=True)  # the target has turned its telemetry off


@pytest.mark.parametrize(
    ("name", "path"),
    [
        on(name, path, id=f"{name}-{path.stem}")
        for name in ENGINES
        for path in sorted((ROOT / "findings" / name).glob("*.json"))
    ],
)
def test_a_catalogued_fault_shows_without_kvcheck(command, name, path):
    def is_confirmed():
        print(command(f"replay {path} --target {name} --json report.json").output)
        return any(each["confirmed"] for each in json.loads(Path("report.json").read_bytes())["findings"])

    assert any(is_confirmed() for _ in range(5 if name == "mistral.rs" else 1))  # its requests race
