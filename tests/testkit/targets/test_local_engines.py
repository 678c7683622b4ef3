"""OpenVINO GenAI, mistral.rs and ONNX Runtime GenAI. `ci/local-engines` runs each one's tests in its environment.

mlx-lm's server shares the tests of adapters and images.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import kvcheck
from kvcheck import Case, Kind, Request, ServerOptions, Status, Wait

ROOT = Path(__file__).parents[3]
ENGINES = ("openvino", "mistral.rs", "onnxruntime")
SERVERS = ("mlx-lm-server", "mistral.rs", "openvino")
IMAGE_SIZES = {"mlx-lm-server": 4, "mistral.rs": 6, "openvino": 10}
TEXT = tuple(range(2, 16))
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
    return pytest.param(name, *more, marks=pytest.mark.needs(name.removesuffix("-server")), **keywords)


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

    # mistral.rs's requests race. OpenVINO's flat logits are NaN in some processes, and a program tests for one form.
    assert any(is_confirmed() for _ in range(10 if name == "mistral.rs" or "flat-logits" in path.stem else 1))


def in_turn(*variants):
    """Each has its own last token."""
    return tuple(op for i, more in enumerate(variants) for op in (Request(str(i), (*TEXT, 20 + i), 2, **more), Wait()))


def adapters_case(name, adapters, **options):
    if name == "openvino":  # its prefix cache ignores adapters
        options["enable_prefix_caching"] = False
    return Case("llama", in_turn(*({"adapter": each} for each in adapters)), context=ServerOptions(**options))


def pictures_case(name, pictures):
    target, model = kvcheck.load_target(name), kvcheck.tiny_model("gemma3")
    if True not in target.options(model)["vision"]:
        pytest.skip("this release takes no images")
    ops = in_turn(*({"images": ((1, IMAGE_SIZES[name], each),)} for each in pictures))
    return Case("gemma3", ops, {} if name == "openvino" else {"window": 64}, ServerOptions())


def reused(outcome):
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert {step.status for step in outcome.steps} == {Status.ACCEPTED}
    return [each.reused for each in outcome.served if each.id.isdigit()]


def changing_the_second(name, **changes):
    """The target, with a fault: the case's second request reaches the engine with these changes."""
    target = kvcheck.load_target(name)
    start = target.start

    def start_careless(model, options):
        server = start(model, options)
        send = server.send
        server.send = lambda query: send(dataclasses.replace(query, **changes) if query.id == "1" else query)
        return server

    target.start = start_careless
    return target


@pytest.mark.parametrize("name", [on(name) for name in SERVERS])
def test_each_adapter_and_scale_has_its_own_logits_and_its_own_cache(name):
    outcome = kvcheck.run_case(name, adapters_case(name, ("p", "r", "q", None, "p")))
    assert reused(outcome) == ([None] * 5 if name == "openvino" else [0, 0, 0, 0, len(TEXT)])
    assert outcome.tally.n_decodes == 5 * 2 + 1


@pytest.mark.parametrize(("name", "option"), [on("mistral.rs", "one_alias"), on("openvino", "dynamic_split_fuse")])
def test_requests_that_are_open_together_keep_their_adapters(name, option):
    case = adapters_case(name, ("p", "q", None, "r"), **{option: True})
    together = dataclasses.replace(case, ops=tuple(op for op in case.ops if op != Wait()))
    assert len(reused(kvcheck.run_case(name, together))) == 4


@pytest.mark.parametrize("name", [on(name) for name in SERVERS])
def test_a_server_that_keeps_the_last_scale_is_caught(name):
    outcome = kvcheck.run_case(changing_the_second(name, adapter="p"), adapters_case(name, ("p", "r")))
    assert outcome.failure.kind is (Kind.WRONG_LOGITS if name == "openvino" else Kind.WRONG_REUSE)


@pytest.mark.parametrize("name", [on(name) for name in SERVERS])
def test_only_the_same_picture_is_a_hit(name):
    outcome = kvcheck.run_case(name, pictures_case(name, (0, 0, 1)))
    assert reused(outcome) == ([None] * 3 if name == "openvino" else [0, len(TEXT), 2])
    assert outcome.tally.n_decodes >= 3 * 2


@pytest.mark.parametrize("name", [on(name) for name in SERVERS])
def test_a_server_that_shows_another_picture_is_caught(name):
    """It is the first with an image, so that only its logprobs can tell."""
    case = pictures_case(name, (0, 0))
    target = changing_the_second(name, images=((1, IMAGE_SIZES[name], 1),))
    assert kvcheck.run_case(target, dataclasses.replace(case, ops=case.ops[2:])).failure.kind is Kind.WRONG_LOGITS


@pytest.mark.needs("mlx-lm")
def test_a_prompt_cache_that_leaves_the_adapter_out_of_its_key_is_caught(monkeypatch):
    from kvcheck.targets.mlx_lm.provider import Provider

    load = Provider.load

    def load_under_one_key(provider, *arguments, **keywords):
        loaded = load(provider, *arguments, **keywords)
        provider.model_key = "any"
        return loaded

    monkeypatch.setattr(Provider, "load", load_under_one_key)
    outcome = kvcheck.run_case("mlx-lm-server", adapters_case("mlx-lm-server", ("p", "q")))
    assert outcome.failure.kind is Kind.WRONG_REUSE


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize(
    ("options", "n_reused"), [({}, 0), ({"n_system": 3}, 3), ({"n_system": 3, "thinking": True}, 6)]
)
def test_a_state_is_kept_after_each_segment_of_a_chat(options, n_reused):
    if kvcheck.load_target("mlx-lm-server").version == "0.31.1":
        pytest.skip("this release has no segments")
    ops = Request("0", (*TEXT[:6], 1, 20, 21)), Wait(), Request("1", (*TEXT[:6], 30, 31))
    assert reused(kvcheck.run_case("mlx-lm-server", Case("lfm2", ops, context=ServerOptions(**options)))) == [
        0,
        n_reused,
    ]


@pytest.mark.parametrize(("name", "field"), [on("mistral.rs", "adapter"), on("mistral.rs", "images")])
def test_a_reproducer_passes_where_the_engine_is_right(name, field, tmp_path):
    case = pictures_case(name, (0, 1)) if field == "images" else adapters_case(name, ("p", "r"))
    target, failure = kvcheck.load_target(name), kvcheck.Failure(Kind.WRONG_LOGITS, "", request="1", allowed=1e-3)
    target.reproducer(case, kvcheck.Outcome(kvcheck.run_case(target, case).steps[:4], failure), tmp_path)
    subprocess.run([sys.executable, "reproduce.py"], cwd=tmp_path, check=True)
