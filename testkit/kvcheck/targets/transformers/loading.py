"""Loading a model into transformers, and finding out how it takes its cache."""

import functools
import inspect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvcheck import AnyModel, Unsupported
from kvcheck.ext import summary
from kvcheck.ext.scripted import MOST_MODELS, ROUNDING, Dialect, Program, load, relative_errors
from kvengine import Model

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Loaded:
    model: Any
    dialect: Dialect
    keyword: str
    """The argument of `forward` that takes the cache, and the field of its output that returns it."""
    makes_own_cache: bool
    """Whether its cache is other than `DynamicCache(config=model.config)`."""
    takes_positions: bool
    can_pad: bool
    """Whether left padding leaves its logits alone when there is no cache."""
    can_pad_between: bool
    """The same for padding between tokens, which is what padding on the right becomes."""


_AS_IN_GENERATE = '''\
def as_in_generate(tokens, **arguments):
    """For a static cache, `generate` makes the masks itself."""
    inputs = model.prepare_inputs_for_generation(tokens, **arguments)
    inputs.pop("logits_to_keep", None)
    return model(**inputs)
'''
_WITHOUT_GENERATE = '''\
def as_in_generate(tokens, **arguments):
    """The class whose head it borrows would make the masks of another model."""
    return model(tokens, **arguments)
'''
_HEADLESS = {"qwen3_vl_text": "Qwen3ForCausalLM"}
"""Text models that have no causal class of their own, and whose they borrow for its output head."""


def _dialect(fused: bool, hf_type: str | None, device: str) -> Dialect:
    import transformers

    attention = "" if fused else ', attn_implementation="eager"'
    names = ("AutoModel", "AutoModelForCausalLM", *_HEADLESS.values(), "DynamicCache", "StaticCache")
    # Windows cannot delete the folder while its weights are mapped.
    can_unmap = "disable_mmap" in inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters
    unmapped = ", disable_mmap=True" if can_unmap else ""
    read = f"from_pretrained(folder, dtype=torch.float32{unmapped}{attention})"
    model = f"model = AutoModelForCausalLM.{read}"
    if hf_type in _HEADLESS:
        model = f"model = {_HEADLESS[hf_type]}.{read}\nmodel.model = AutoModel.{read}"
    if device != "cpu":
        exactly = "torch.backends.cudnn.allow_tf32 = False  # which would round convolutions"
        model = f"torch.set_default_device({device!r})\n{exactly}\n{model}\nmodel.to({device!r})"
    return Dialect(
        imports={
            "copy": "import copy",
            "np": "import numpy as np",
            "torch": "import torch",
            **{name: f"from transformers import {name}" for name in names},
        },
        load=f"{model}\nmodel.requires_grad_(False)",
        cacheless="model(torch.tensor([tokens]), use_cache=False).logits[0]",
        to_numpy="{}.cpu().numpy()",
        definitions={"as_in_generate": _WITHOUT_GENERATE if hf_type in _HEADLESS else _AS_IN_GENERATE},
    )


@functools.lru_cache(maxsize=MOST_MODELS)
def loaded(model: AnyModel, fused: bool, device: str) -> Loaded:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dialect = _dialect(fused, model.architecture.hf_type if isinstance(model, Model) else None, device)
    module = load(dialect, model)
    parameters = inspect.signature(module.forward).parameters
    keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), None)
    if keyword is None:
        raise Unsupported(f"{model.arch} takes no cache in transformers")
    program = Program(dialect, model=module)
    tokens = [token % model.n_vocab for token in range(3, 40, 2)]
    try:
        plain = program.array(dialect.cacheless, tokens=tokens)
    except Exception as error:
        raise Unsupported(f"this {model.arch} fails without any cache: {summary(error)}") from None
    if (
        fused
        and relative_errors(plain, _plain_logits(loaded(model, False, device), tokens)).max() > ROUNDING["f32"] / 2
    ):
        raise Unsupported(f"the default attention of this {model.arch} differs from its eager one without any cache")
    try:
        cache = program.ask("model(torch.tensor([tokens]), use_cache=True)").get(keyword)
    except Exception as error:  # the first decode makes the same call, and will show it
        if not isinstance(model, Model):  # a shrunk config can be at odds with itself, and still run without a cache
            raise Unsupported(f"this {model.arch} fails in its first pass with a cache: {summary(error)}") from None
        cache = NotImplemented
    if cache is None:
        raise Unsupported(f"{model.arch} returns no cache in transformers")
    positions = "position_ids" in parameters
    own = not _follows_from_config(cache, module.config)
    can_pad, between = (_can_pad(program, tokens, plain, positions, after) for after in (0, 3))
    return Loaded(module, dialect, keyword, own, positions, can_pad, can_pad and between)


def padding_arguments(
    paddings: Sequence[Collection[int]], start: int, stop: int, *, positions: bool, mask_from: int = 0
) -> str:
    """What `generate` passes with the columns from `start` to `stop` of a batch that has these columns of padding."""
    whole = [[int(column not in padding) for column in range(stop)] for padding in paddings]
    mask = [row[mask_from:] for row in whole]
    ids = [[max(count - 1, 0) for count in itertools.accumulate(row)][start:] for row in whole]
    return f", attention_mask=torch.tensor({mask})" + (f", position_ids=torch.tensor({ids})" if positions else "")


def _follows_from_config(cache: Any, config: Any) -> bool:
    import transformers

    try:
        layers = transformers.DynamicCache(config=config).layers
    except Exception:
        return False
    return type(cache) is transformers.DynamicCache and list(map(type, cache.layers)) == list(map(type, layers))


def _plain_logits(loaded: Loaded, tokens: list[int]) -> Any:
    return Program(loaded.dialect, model=loaded.model).array(loaded.dialect.cacheless, tokens=tokens)


def _can_pad(program: Program, tokens: list[int], plain: Any, positions: bool, after: int) -> bool:
    """With padding after so many tokens."""
    counts = (1, 6, 11)
    rows = [tokens[:after] + [0] * n + tokens[after:-n] for n in counts]
    arguments = padding_arguments([range(after, after + n) for n in counts], 0, len(tokens), positions=positions)
    try:
        logits = program.array(f"model(torch.tensor({rows}), use_cache=False{arguments}).logits")
        errors = [relative_errors(logits[i, after + n :], plain[after:-n]).max() for i, n in enumerate(counts)]
    except Exception:
        return False
    return bool(max(errors) < ROUNDING["f32"] / 2)
