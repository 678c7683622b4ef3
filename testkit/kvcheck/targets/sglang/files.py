"""The folders that SGLang loads: a model, its draft and its adapters."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kvcheck import AnyModel, tiny_adapter
from kvcheck.ext import ADAPTERS, Options, draft_model
from kvengine import Model


def save(model: AnyModel, options: Options, folder: Path) -> None:
    """Those that are not there yet."""
    if not (folder / "model").exists():
        if (own := getattr(model, "path", None)) and Path(own).is_dir():
            (folder / "model").symlink_to(Path(own).resolve())
        else:
            model.save(folder / "model")
    if not isinstance(model, Model):
        return
    if options["draft"] != "none" and not (folder / "draft").exists():
        draft_model(model).save(folder / "draft")
    for name in ADAPTERS if options["lora"] else ():
        if not (path := folder / f"adapter-{name}").exists():
            _save_adapter(model, *ADAPTERS[name], path)


def _save_adapter(model: Model, seed: int, scale: float, path: Path) -> None:
    """SGLang ignores the factors of the values unless the queries have some too, so those get zeros."""
    adapter = tiny_adapter(model, seed)
    factors = {weight: (a, scale * b) for weight, (a, b) in adapter.factors.items()}
    by_name = {weight.name: weight for weight in model.declarations}
    for weight, (a, _) in adapter.factors.items():
        if ".attn_v." in weight.name:
            queries = by_name[weight.name.replace(".attn_v.", ".attn_q.")]
            factors[queries] = np.zeros_like(a), np.zeros((queries.shape[0], len(a)), a.dtype)
    replace(adapter, factors=factors).save(path)
