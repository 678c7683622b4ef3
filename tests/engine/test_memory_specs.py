"""Memories that no built-in architecture declares, and declarations that are wrong."""

import dataclasses

import numpy as np
import pytest

from kvcheck import ContextOptions, Feed, History, tiny_model
from kvcheck.oracle.reference import reference_logits
from kvengine import Batch, Context, Model, ModelError
from kvengine.ext import Window, find_architecture, standard_parts


def with_spec(arch, change):
    """The tiny model, with `change` applied to its memory spec."""

    class Changed(type(find_architecture(arch))):
        def create_memory(self, hp):
            return change(super().create_memory(hp))

    usual = tiny_model(arch)
    return Model(Changed(), usual.hparams, lambda weight: usual.weights[weight.name])


def redeclared(arch, change):
    """The same for each layer's attention spec."""
    return with_spec(arch, lambda spec: dataclasses.replace(spec, attention=tuple(map(change, spec.attention))))


def assert_agrees_with_the_oracle(model, context):
    tokens = tuple(range(3, 40, 3))
    entries = History.empty(model, ContextOptions()).fed(Feed((0,), tokens)).seqs[0].entries
    assert np.allclose(context.decode(Batch.of({0: tokens})), reference_logits(model, (), entries), atol=3e-5)


def test_slopes_sinks_and_a_cap_work_together():
    model = redeclared("gpt-oss", lambda spec: dataclasses.replace(spec, slopes=(0.5, 0.25, 0.1, 0.0), softcap=3.0))
    assert_agrees_with_the_oracle(model, Context(model, n_ubatch=4))


def test_each_kind_of_window_gets_a_cache_of_its_own():
    model = redeclared("llama", lambda spec: dataclasses.replace(spec, window=Window(3 + spec.layer)))
    assert_agrees_with_the_oracle(model, context := Context(model, n_ubatch=2, n_seq_max=1))
    assert all(name in context.save_state() for name in (b'"swa/pending"', b'"swa2/pending"'))


@pytest.mark.parametrize("wrong", [{"n_head_kv": 1}, {"value_width": 8}, {"key_width": 32}])
def test_keys_that_are_not_as_declared_are_refused_with_both_shapes(wrong):
    with pytest.raises(ModelError, match=r"layer 0 attends with .* but declared"):
        Context(redeclared("llama", lambda spec: dataclasses.replace(spec, **wrong)))


def test_layers_that_remember_nothing_still_have_positions():
    context = Context(tiny_model("nemotron_h").only([2]))
    context.decode(Batch.of({0: [1, 2, 3]}))
    assert (context.memory.seq_pos_min(0), context.memory.seq_pos_max(0)) == (0, 2)


def test_poison_fills_freed_states():
    parts = []

    def compose(setup):
        parts.extend(standard_parts(setup))
        return parts

    model = with_spec("mamba2", lambda spec: dataclasses.replace(spec, compose=compose))
    context = Context(model, n_seq_max=2, poison=True)
    context.decode(Batch.of({0: [1], 1: [2]}))
    conv = parts[0].tensors()[0]
    context.memory.seq_rm(1)
    assert np.isnan(conv.array).all(axis=(1, 2)).tolist() == [False, True, False]  # the last is the zero state
