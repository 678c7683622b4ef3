"""Records a few logits of each exact architecture from another engine, for the tests that have none installed.

The oracle shares its blocks with the engine, so only numbers from elsewhere can show that a block is wrong.
"""

import argparse
import importlib.metadata
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import kvcheck
from kvengine.ext import HostArray, architectures

RECORD = Path(__file__).parents[1] / "tests/samples/peer-logits.jsonl"
TOKENS = random.Random(0).choices(range(256), k=48)
"""Past every window and chunk, and the unscaled context of 32."""
ROWS, N_LOGITS = [1, 20, 47], 12


def models() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each architecture as it is, and with the last value of all that is drawn. Llama also has each rope scaling."""
    for each in architectures():
        draws = each.hparams.draws()
        yield each.name, {}
        yield each.name, {name: values[-1] for name, values in draws.items()}
        if each.name == "llama":
            yield from ((each.name, {"rope_scaling": value}) for value in dict.fromkeys(draws["rope_scaling"][1:]))


def transformers_logits(folder: Path) -> tuple[Any, HostArray]:
    """The library's model, and its logits for `TOKENS`."""
    import torch
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    headless = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_vl_text"
    causal = transformers.Qwen3ForCausalLM if headless else transformers.AutoModelForCausalLM
    peer, report = causal.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    if headless:
        peer.model = transformers.AutoModel.from_pretrained(folder, **options)
        peer.config = peer.model.config
    with torch.no_grad():
        return peer, peer(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def mlx_lm_logits(folder: Path) -> HostArray:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    return np.array(load_model(folder)[0](mx.array([TOKENS]))[0])


def recorded(arch: str, hparams: dict[str, Any]) -> dict[str, Any]:
    peer = "mlx-lm" if arch == "rwkv7" else "transformers"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kvcheck.tiny_model(arch, **hparams).save(folder)
        logits = mlx_lm_logits(folder) if peer == "mlx-lm" else transformers_logits(folder)[1]
    rows = logits[ROWS, :N_LOGITS].astype(float).round(6).tolist()
    return {"arch": arch, "hparams": hparams, "peer": f"{peer} {importlib.metadata.version(peer)}", "logits": rows}


if __name__ == "__main__":
    argparse.ArgumentParser(prog="tools/run record-peers", description=__doc__).parse_args()
    RECORD.write_text("".join(json.dumps(recorded(*model)) + "\n" for model in models()), encoding="utf-8")
