"""Exporting a model with ONNX Runtime GenAI's own builder, and the fixed text of the programs that run it."""

import functools
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvcheck import AnyModel, Unsupported
from kvcheck.ext import Exporter, summary
from kvcheck.ext.scripted import MOST_MODELS, Dialect, Program, load

_IMPORTS = {
    "np": "import numpy as np",
    "og": 'import os; os.environ["ORT_DISABLE_TELEMETRY"] = "1"; import onnxruntime_genai as og',
}
_LOAD = """\
config = og.Config(str(folder))
config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1, "log_severity_level": 4}}}}')
model = og.Model(config)"""
_CACHELESS = "append(og.Generator(model, og.GeneratorParams(model)), [tokens])[0]"
"""The library has no pass without a cache. A new generator's first is the nearest."""
_DEFINITIONS = {
    "new_generator": """\
def new_generator(batch_size, max_length, shared):
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=batch_size, max_length=max_length, past_present_share_buffer=shared)
    return og.Generator(model, params)
""",
    "append": """\
def append(generator, rows):
    generator.append_tokens(np.array(rows, np.int32))
    return generator.get_output("logits")
""",
    "generate": '''\
def generate(generator, tokens):
    """One step, in which each row is made to choose its token."""
    scores = np.zeros_like(generator.get_logits())
    scores[range(len(tokens)), 0, tokens] = 1
    generator.set_logits(scores)
    generator.generate_next_token()
    return generator.get_logits()
''',
    "try_to_rewind": '''\
def try_to_rewind(generator, length):
    """A window that has moved on refuses."""
    try:
        generator.rewind_to(length)
    except RuntimeError as error:
        if "have already been evicted" not in str(error):
            raise
        return False
    return True
''',
}


class Loaded(NamedTuple):
    dialect: Dialect
    model: Any
    context_length: int
    pad: int
    stops: list[int]


def _export(source: Path, folder: Path, **options: str) -> None:
    from onnxruntime_genai.models import builder

    with tempfile.TemporaryDirectory() as scratch:
        arguments = (None, str(source), str(folder), "fp32", "cpu", scratch)
        extra = builder.parse_extra_options(*arguments, [f"{name}={value}" for name, value in options.items()])
        builder.create_model(*arguments, **extra)


EXPORTER = Exporter(_export, ("onnxruntime-genai", "onnx-ir", "transformers"), {"hf_token": "false"})
_WITH_WHOLE_WINDOWS = replace(EXPORTER, options={**EXPORTER.options, "windowed_kv_cache": "false"})


@functools.lru_cache(maxsize=MOST_MODELS)
def loaded(model: AnyModel, keeps_windows: bool) -> Loaded:
    exporter = _WITH_WHOLE_WINDOWS if keeps_windows else EXPORTER

    def replace_by_export(folder: Path) -> None:
        shutil.rmtree(folder)
        exporter.save(model, folder)

    dialect = Dialect(_IMPORTS, _LOAD, _CACHELESS, "np.asarray({})", replace_by_export, _DEFINITIONS)
    config = json.loads((exporter.folder(model) / "genai_config.json").read_bytes())["model"]
    module = load(dialect, model)
    try:
        Program(dialect, model=module).array(dialect.cacheless, tokens=[1])
    except RuntimeError as error:
        raise Unsupported(f"this {model.arch} fails with nothing in its cache: {summary(error)}") from None
    stops = config["eos_token_id"]
    return Loaded(
        dialect=dialect,
        model=module,
        context_length=config["context_length"],
        pad=config["pad_token_id"],
        stops=stops if isinstance(stops, list) else [stops],
    )
