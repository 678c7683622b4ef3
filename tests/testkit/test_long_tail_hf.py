import json
import random

import pytest

import kvcheck
from kvcheck import Case, Decode, Feed
from kvcheck.commands import call
from kvcheck.models import building, long_tail
from kvengine import ModelError
from kvengine.ext import Window
from tests.damage import ODD_VALUES

pytestmark = pytest.mark.needs("transformers")

MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 4096,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "awq", "bits": 4},
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
}
TWO_DECODES = (Decode((Feed((0,), tuple(range(5, 17))),)), Decode((Feed((0,), (3,)),)))


def make(output, arch=None, like=None, settings=(), dtype="f32"):
    given = {"arch": arch, "like": like, "lib": None, "output": output, "settings": list(settings)}
    plain = dict.fromkeys(("for_mlx_lm", "vision", "adapter", "keep_tokenizer"), False)
    return call("make", {**given, **plain, "seed": 0, "dtype": dtype, "says": None, "adapter_seed": None})


def saved(folder, arch, **settings):
    building.build_model(arch, settings).save(folder)
    return json.loads((folder / "config.json").read_text())


def written(path, config, encoding="utf-8"):
    path.write_text(json.dumps(config, indent=2), encoding=encoding, newline="\r\n")
    return path


@pytest.mark.parametrize(
    ("arch", "memory"),
    [
        ("Mistral", "iswa"),
        ("OPT", "kv"),
        ("deepseek-v3", "kv"),
        ("lfm2_moe", "hybrid"),
        ("bart", "kv"),
        ("roberta", "kv"),
    ],
)
def test_a_type_is_built_tiny_and_agrees_with_itself(arch, memory, tmp_path):
    settings = {"format": "hf"}
    model = building.build_model(arch, settings)
    assert model.memory_spec.kind == memory == long_tail.recorded("hf")[model.arch]
    model.save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2e6
    outcome = kvcheck.run_case(kvcheck.load_target("transformers"), Case(arch, TWO_DECODES, settings))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.tally.n_decodes > 1


def test_the_names_read_from_source_are_the_librarys_own():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    assert long_tail.installed("hf") == tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def test_the_folder_generates_text_and_one_wrong_token_shows(tiny_model_path):
    import torch
    import transformers

    pipeline = transformers.pipeline("text-generation", model=str(tiny_model_path("falcon_mamba", format="hf")))
    assert pipeline("hi", max_new_tokens=3)[0]["generated_text"].startswith("hi")
    right, wrong = pipeline.model(torch.tensor([[first, *range(20)] for first in (1, 2)])).logits[:, -1]
    assert (right - wrong).norm() / right.norm() > 1e-2


def test_the_seed_alone_decides_the_weights(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        saved(tmp_path / name, "opt", seed=seed)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_config_keeps_what_matters_to_a_cache(encoding, tmp_path):
    assert make(tmp_path / "tiny", like=written(tmp_path / "Config.json", MIXTRAL, encoding)) == 0
    config = json.loads((tmp_path / "tiny/config.json").read_text())
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (8, 2)
    assert config["num_experts_per_tok"] == config["num_local_experts"] == 2
    assert (config["sliding_window"], config["rope_parameters"]["original_max_position_embeddings"]) == (8, 64)
    assert (config["dtype"], config.get("quantization_config")) == ("float32", None)


def test_a_layer_of_each_kind_is_kept(tmp_path):
    kinds = ["sliding_attention"] * 20 + ["full_attention"] + ["sliding_attention"] * 5
    source = {"model_type": "olmo3", "num_hidden_layers": 26, "layer_types": kinds}
    like = str(written(tmp_path / "config.json", source))
    assert saved(tmp_path / "a", "olmo3", like=like)["layer_types"] == ["sliding_attention", "full_attention"]
    assert saved(tmp_path / "b", "olmo3", like=like, n_layer=4)["layer_types"].count("full_attention") == 1


@pytest.mark.parametrize("outer", ["llava", "not_in_transformers"])
def test_a_nested_language_model_is_found(outer, tmp_path):
    path = written(tmp_path / "config.json", {"model_type": outer, "text_config": MIXTRAL})
    assert building.arch_like(path) == "mixtral"


def test_a_rotation_that_follows_the_length_limits_the_positions(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    source = {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": scaling}
    like = str(written(tmp_path / "config.json", source))
    assert saved(tmp_path / "tiny", "phi3", like=like)["rope_parameters"]["long_factor"] == [2.0] * 8
    assert building.build_model("phi3", {"like": like}).memory_spec.n_positions == 64


def test_code_that_a_config_names_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert "auto_map" not in saved(tmp_path / "a", "mixtral", like=written(tmp_path / "config.json", MIXTRAL | code))
    with pytest.raises(ModelError, match="never run"):
        building.arch_like(written(tmp_path / "other.json", {"model_type": "own", **code}))
    assert not (tmp_path / "ran").exists()


def test_settings_reach_any_key_and_derived_sizes_follow(tmp_path):
    config = saved(tmp_path, "mistral", window=5, hidden_size=96, num_attention_heads=3, rope_theta=50.0)
    assert (config["sliding_window"], config["head_dim"], config["rope_parameters"]["rope_theta"]) == (5, 32, 50)
    assert building.build_model("mistral", {"sliding_window": 5}).memory_spec.windows == (Window(5),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "mistrall"}, "Did you mean mistral"),
        ({"arch": "mistral", "settings": ["sliding_windw=4"]}, "Did you mean sliding_window"),
        ({"arch": "mistral", "settings": ["num_hidden_layers=0"]}, "num_hidden_layers must be a whole number"),
        ({"arch": "mistral", "settings": ["num_key_value_heads=3", "n_head=4"]}, "cannot build and run"),
        ({"arch": "mistral", "settings": ["intermediate_size=100000000"]}, "not tiny"),
        ({"arch": "mistral", "dtype": "q8_0"}, "bf16, f16, f32"),
        ({}, "name an architecture"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert make(tmp_path / "out", **arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "message"), [("{", "valid JSON"), ("[]", "no model_type"), (None, "cannot be read")])
def test_a_file_that_is_no_config_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ModelError, match=message):
        building.arch_like(tmp_path / "config.json")


@pytest.mark.parametrize("wrapper", [lambda text: text, lambda text: {"model_type": "llava", "text_config": text}])
def test_too_many_layers_are_refused_before_any_is_listed(wrapper, tmp_path):
    config = wrapper({"model_type": "qwen2", "num_hidden_layers": 10**30})
    with pytest.raises(ModelError, match=r"num_hidden_layers is .* 1,024 layers at most"):
        building.arch_like(written(tmp_path / "config.json", config))


def test_any_value_in_a_config_is_shrunk_or_refused(tmp_path):
    dice = random.Random(0)
    configs = [MIXTRAL | {key: value} for key in MIXTRAL for value in dice.sample(ODD_VALUES, 3)]
    statuses = [make(tmp_path / "out", like=written(tmp_path / f"{i}.json", each)) for i, each in enumerate(configs)]
    assert set(statuses) == {0, 2}


@pytest.mark.parametrize(
    ("model_type", "cause"), [("vit", "vit is not a causal language model"), ("mixtrall", "Did you mean mixtral")]
)
def test_a_config_of_no_language_model_is_refused_in_a_line_or_two(model_type, cause, tmp_path):
    with pytest.raises(ModelError, match=cause) as refusal:
        building.arch_like(written(tmp_path / "config.json", {"model_type": model_type}))
    assert len(str(refusal.value)) < 200


def test_the_source_is_not_overwritten(tmp_path):
    assert make(tmp_path, like=written(tmp_path / "config.json", MIXTRAL)) == 2
    assert json.loads((tmp_path / "config.json").read_text()) == MIXTRAL


def test_a_type_that_is_not_causal_is_skipped_with_the_reason():
    outcome = kvcheck.run_case(kvcheck.load_target("transformers"), Case("xlnet", TWO_DECODES))
    assert "not causal" in outcome.unsupported


def test_a_real_folder_without_an_architecture_is_judged_by_self_replay(tmp_path):
    saved(tmp_path, "opt")
    with pytest.raises(ModelError, match="over itself"):
        building.open_model(tmp_path).save(tmp_path)
    case = Case("opt", TWO_DECODES, {"path": str(tmp_path)})
    outcome = kvcheck.run_case(kvcheck.load_target("transformers"), case)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.tally.n_decodes > 1


def test_the_listing_has_each_name_once_and_exact_ones_win():
    rows = building.listings()
    oracles = {row.name: row.oracle for row in rows}
    assert len({long_tail.folded(name) for name in oracles}) == len(rows)
    assert (oracles["gemma3"], oracles["mistral"], "gemma3_text" in oracles) == ("exact", "self-replay", False)
