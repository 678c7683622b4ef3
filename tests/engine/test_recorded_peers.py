"""The blocks that the engine and the oracle share, held to logits that other engines gave. It needs none of them."""

import json

import numpy as np
import pytest

import kvcheck
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.texts import entries
from kvengine import Batch, Context
from kvengine.ext import architectures
from tools.record_peers import N_LOGITS, RECORD, ROWS, TOKENS

RECORDS = [json.loads(line) for line in RECORD.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: f"{record['arch']} {record['hparams']}")
def test_the_engine_and_the_oracle_give_a_peers_logits(record):
    model = kvcheck.tiny_model(record["arch"], **record["hparams"])
    engine = Context(model, n_ctx=64, n_seq_max=1).decode(Batch.of({0: TOKENS}))
    for logits in (engine, reference_logits(model, (), entries(TOKENS, 0))):
        errors = np.sqrt(np.mean((logits[ROWS, :N_LOGITS] - record["logits"]) ** 2, axis=-1))
        assert (errors / np.sqrt(np.mean(logits[ROWS] ** 2, axis=-1))).max() < 2e-5


def test_every_built_in_architecture_is_recorded():
    built_in = {each.name for each in architectures() if type(each).__module__.startswith("kvengine.")}
    assert {record["arch"] for record in RECORDS} == built_in, "run tools/run record-peers"
