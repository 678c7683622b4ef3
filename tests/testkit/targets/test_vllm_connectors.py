"""Connectors that bring their own worker half. These need vLLM, and so the Python that ci/install-vllm prints."""

import json

import pytest

import kvcheck
from kvcheck import Case, Request, Reset, ServerOptions, Wait

pytestmark = pytest.mark.needs("vllm")
EXAMPLE = "vllm.distributed.kv_transfer.kv_connector.v1.example_connector"
PROMPT = tuple(range(14))
REPEATED = (Request("a", PROMPT), Wait(), Request("b", PROMPT))
FLAWED = f"""\
from {EXAMPLE} import ExampleConnector

class Flawed(ExampleConnector):
    def save_kv_layer(self, name, tensor, attention):
        super().save_kv_layer(name, {{saved}}, attention)

    def register_kv_caches(self, tensors):
        self.first = next(iter(tensors.values()))
"""


def case(connector, folder, ops=REPEATED):
    extra = json.dumps({"shared_storage_path": str(folder / "Shelf")})
    options = ServerOptions(connector=connector, connector_config=extra, enable_prefix_caching=False)
    return Case("llama", ops, context=options)


def test_vllms_example_connector_moves_the_fingerprints_itself(tmp_path):
    outcome = kvcheck.run_case("vllm", case(f"{EXAMPLE}:ExampleConnector", tmp_path))
    assert (outcome.failure, outcome.served[1].reused) == (None, 12)
    assert list((tmp_path / "Shelf").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "saved", "found"),
    [
        ("another_layer", "self.first", "bytes that do not belong together there"),
        ("swapped_heads", "tensor.flip(1)", "bytes that do not belong together there"),
        ("one_token_off", "tensor.roll(1, 2)", "another position"),
        ("nothing", "tensor.new_zeros(tensor.shape)", "zeros"),
    ],
)
def test_a_worker_half_that_moves_the_wrong_bytes_is_caught(name, saved, found, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(FLAWED.format(saved=saved), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert kvcheck.run_case("vllm", case(f"{name}:Flawed", tmp_path)).failure.message == f"a full layer reads {found}"


def test_a_connector_without_a_reset_of_its_own_is_sent_none(tmp_path):
    ops = (*REPEATED[:2], Reset(), REPEATED[2])
    outcome = kvcheck.run_case("vllm", case(f"{EXAMPLE}:ExampleConnector", tmp_path, ops))
    assert (outcome.failure, outcome.steps[2].note) == (None, "the server has no reset")


@pytest.mark.parametrize("extra", ["[1]", "{"])
def test_a_connectors_settings_must_be_an_object(extra):
    options = ServerOptions(connector=f"{EXAMPLE}:ExampleConnector", connector_config=extra)
    with pytest.raises(kvcheck.UsageError, match="connector_config must be a JSON object"):
        kvcheck.run_case("vllm", Case("llama", REPEATED, context=options))
