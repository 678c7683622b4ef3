"""A tiny model is small, the same everywhere, and shows faults far above its rounding."""

import hashlib
import json
import random

import numpy as np
import pytest

import kvcheck
from kvengine import Batch, Context
from kvengine.ext import architectures

NAMES = [a.name for a in architectures() if type(a).__module__.startswith("kvengine.")]
PAST, PROBES = (random.Random(n).choices(range(288), k=n) for n in (16, 4))
VISIBLE = 2e-3


def probed(model, past=PAST, edit=lambda memory: None):
    context = Context(model, n_ctx=32, n_seq_max=1)
    context.decode(Batch.of({0: past}))
    edit(context.memory)
    return context.decode(Batch.of({0: PROBES}))


def moved(model, *args, **kwargs):
    right = probed(model)
    return (np.linalg.norm(probed(model, *args, **kwargs) - right, axis=-1) / np.linalg.norm(right, axis=-1)).max()


def rounding(arch, tokens, **hparams):
    case = {"format": 1, "arch": arch, "model": hparams, "ops": [{"op": "decode", "tokens": {"0": tokens}}]}
    return kvcheck.replay(kvcheck.parse_case(json.dumps(case))).tally.error


def having(feature):
    return pytest.mark.parametrize("arch", [name for name in NAMES if feature(kvcheck.tiny_model(name).memory_spec)])


@pytest.mark.parametrize("arch", NAMES)
def test_the_file_is_under_two_megabytes(arch, tiny_model_path):
    assert tiny_model_path(arch).stat().st_size < 2_000_000


@having(lambda spec: spec.attention)
def test_one_lost_token_shows(arch):
    assert moved(kvcheck.tiny_model(arch), edit=lambda memory: memory.seq_rm(0, 12, 13)) > VISIBLE


@having(lambda spec: any(layer.rope or layer.slopes for layer in spec.attention))
def test_one_position_off_shows(arch):
    assert moved(kvcheck.tiny_model(arch), edit=lambda memory: memory.seq_add(0, 15, None, 1)) > VISIBLE


@having(lambda spec: any(state.name != "conv" for state in spec.states))
def test_the_state_alone_remembers_the_first_of_sixteen_tokens(arch):
    model = kvcheck.tiny_model(arch)
    assert moved(model.only([model.memory_spec.states[0].layer]), [PAST[0] + 1, *PAST[1:]]) > VISIBLE


@pytest.mark.parametrize("arch", NAMES)
def test_rounding_is_small(arch):
    assert 0 < rounding(arch, random.Random(1).choices(range(288), k=48)) < 5e-6


def test_rounding_stays_small_where_a_state_nearly_cancels():
    tokens = random.Random(0).choices(range(256), k=5)
    model = {"n_head_kv": 4, "head_dim": 64, "rope_base": 100.0}
    assert rounding("granitehybrid", tokens, **model) < 5e-6


def test_rounding_stays_small_where_the_reading_of_a_delta_state_nearly_cancels():
    patch = kvcheck.Decode((kvcheck.Feed((0,), (49,)),), image=kvcheck.Image(1))
    text = kvcheck.Decode((kvcheck.Feed((0,), (260, 12)),))
    case = kvcheck.Case("qwen35", (patch, text), {"n_head_kv": 1, "n_key_head": 1})
    assert 0 < kvcheck.replay(case).tally.error < 5e-6


LATER = ["deepseek32", "gemma4", "glm-dsa", "kimi-linear", "qwen35", "qwen3vl"]


@pytest.mark.parametrize(
    ("archs", "wanted"),
    [([name for name in NAMES if name not in LATER], "f730c25d509348c7"), (LATER, "a964030aa90e165f")],
)
def test_the_weights_are_the_same_bytes_everywhere(archs, wanted):
    """Saved cases depend on them. A change here changes what every such case means."""
    digest = hashlib.sha256()
    for arch in archs:
        for _, values in sorted(kvcheck.tiny_model(arch).weights.items()):
            digest.update(values.astype("<f4").tobytes())
    assert digest.hexdigest()[:16] == wanted


def test_the_seed_changes_the_weights():
    assert kvcheck.tiny_model("llama", 1).fingerprint != kvcheck.tiny_model("llama", 2).fingerprint
