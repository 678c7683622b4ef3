"""Reaching transformers, which is optional and slow to import."""

import contextlib
import functools
import importlib.util
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvengine import ModelError

HOW_TO_GET = "pip install '.[transformers]'"


@functools.cache
def causal_types() -> tuple[str, ...]:
    """Empty if transformers is missing. They are read from its source where they can be, which saves seconds."""
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None or importlib.util.find_spec("torch") is None:
        return ()
    with contextlib.suppress(OSError):
        source = Path(package.origin).with_name("models").joinpath("auto", "modeling_auto.py").read_text("utf-8")
        if table := re.search(r"(?ms)^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = OrderedDict\($(.*?)^\)$", source):
            return tuple(re.findall(r'\(\s*"([\w-]+)",', table[1]))
    with transformers_or("transformers cannot be imported"):
        return tuple(
            importlib.import_module("transformers.models.auto.modeling_auto").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        )


@contextlib.contextmanager
def transformers_or(failure: str) -> Iterator[Any]:
    """The library, kept quiet. Whatever it raises becomes a `ModelError` that starts with `failure`."""
    try:
        import transformers
    except ImportError:
        raise ModelError(f"this model needs transformers: {HOW_TO_GET}") from None
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{failure}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
