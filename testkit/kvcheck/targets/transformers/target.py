"""The transformers target."""

import copy
import functools
import importlib.metadata
import inspect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvcheck.cases.case import ContextOptions
from kvcheck.cases.ops import Decode, Load, Op, Save, SeqCp, SeqRm
from kvcheck.errors import Unsupported, UsageError
from kvcheck.models.catalogue import AnyModel
from kvcheck.oracle.contract import Duty, Verdict
from kvcheck.oracle.history import History
from kvcheck.oracle.tolerance import Arithmetic
from kvcheck.targets.protocol import Capabilities, Rule
from kvengine import Batch, ModelError


def _inexpressible(history: History, op: Op, verdict: Verdict) -> bool:
    if isinstance(op, Decode) and any(feed.start or len(feed.seqs) > 1 for feed in op.feeds):
        return True
    if isinstance(op, SeqRm | SeqCp) and (op.p0, op.p1) != (None, None):
        return True
    return verdict.duty is Duty.MUST_REFUSE or (isinstance(op, Save | Load) and op.seq is None)


class TransformersTarget:
    name = "transformers"

    def __init__(self, backend: str = "cpu") -> None:
        try:
            self.version = importlib.metadata.version("transformers")
        except ImportError:
            raise UsageError("transformers is not installed: pip install '.[transformers]'") from None

    def capabilities(self, model: AnyModel, options: ContextOptions) -> Capabilities:
        return Capabilities(
            ops=("decode", "seq_rm", "seq_cp", "save", "load"),
            preconditions=(Rule("the library has no call for it", _inexpressible),),
            arithmetic=Arithmetic(f32_angles=True),
        )

    def open(self, model: AnyModel, options: ContextOptions) -> Any:
        return TransformersSession(_loaded(model), model.n_vocab)


@functools.lru_cache(maxsize=16)
def _loaded(model: AnyModel) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save(path := Path(folder, "model"))
        except ModelError as error:
            raise Unsupported(str(error)) from None
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)


class TransformersSession:
    def __init__(self, model: Any, n_vocab: int) -> None:
        self._model, self._n_vocab = model, n_vocab
        parameters = inspect.signature(model.forward).parameters
        self._keyword = next(
            (name for name in ("cache", "cache_params", "state") if name in parameters), "past_key_values"
        )
        self._caches: dict[int, Any] = {}

    def forward(self, tokens: Sequence[int]) -> Any:
        import torch

        return self._model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    def decode(self, batch: Batch) -> Any:
        import torch

        rows = np.empty((len(batch.tokens), self._n_vocab))
        seqs = np.array(batch.seqs)[:, 0]
        for seq in dict.fromkeys(seqs.tolist()):
            tokens = torch.tensor(np.array(batch.tokens)[seqs == seq])[None]
            output = self._model(tokens, use_cache=True, **{self._keyword: self._caches.get(seq)})
            self._caches[seq], rows[seqs == seq] = output.get(self._keyword), output.logits[0].numpy()
        return rows[np.array(batch.logits)]

    def seq_rm(self, seq: int | None, p0: int | None, p1: int | None) -> None:
        self._caches = {each: cache for each, cache in self._caches.items() if seq not in (None, each)}

    def seq_cp(self, src: int, dst: int, p0: int | None, p1: int | None) -> None:
        self.load(dst, self.save(src))

    def save(self, seq: int) -> Any:
        return copy.deepcopy(self._caches.get(seq))

    def load(self, seq: int, snapshot: Any) -> None:
        self._caches[seq] = copy.deepcopy(snapshot)
