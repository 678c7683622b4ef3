import numpy as np
import pytest

import kvcheck
from kvcheck.oracle.tolerance import ROUNDING
from kvengine import Model
from kvengine.ext import architectures


@pytest.mark.parametrize("arch", [architecture.name for architecture in architectures()])
def test_the_smallest_faults_stand_a_hundred_times_above_the_tolerance(arch):
    runs = [kvcheck.sensitivity(kvcheck.tiny_model(arch), seed=seed) for seed in range(3)]
    assert runs[0]
    for fault in runs[0]:
        effects = np.concatenate([run[fault] for run in runs])
        assert np.mean(effects >= 100 * ROUNDING["f32"]) >= 0.95, fault


def test_the_usual_faint_weights_would_hide_them():
    model, rng = kvcheck.tiny_model("llama"), np.random.default_rng(0)
    faint = Model(model.architecture, model.hparams, lambda weight: rng.normal(0, 0.01, weight.shape))
    assert max(kvcheck.sensitivity(faint)["one position off"]) < ROUNDING["f32"]


def test_one_wrong_token_among_256_still_shows_in_float32():
    effects = kvcheck.sensitivity(kvcheck.tiny_model("llama"), n_tokens=256, stride=32)
    assert [len(sizes) for sizes in effects.values()] == [8, 8]
    assert min(map(min, effects.values())) > ROUNDING["f32"]
