"""`kvcheck graph`."""

import re
import shutil
import subprocess
from pathlib import Path

from kvcheck.cases.case import split_settings
from kvcheck.commands import PASSED
from kvcheck.commands.settings import parse_settings, split_pairs
from kvcheck.errors import UsageError
from kvcheck.models.tiny import tiny_model
from kvcheck.report.graph.dot import plan_as_dot
from kvcheck.report.graph.node_list import memory_table, plan_as_list
from kvengine import Blueprint, Model
from kvengine.ext import find_architecture, staged


def main(
    *,
    arch: str | None,
    model: Path | None,
    output: Path | None,
    layers: str | None,
    backend: str,
    n_gpu_layers: int | None,
    pins: list[str] | None,
    settings: list[str] | None,
    full_colour: bool,
) -> int:
    hparams, options = split_settings(parse_settings(settings))
    chosen = None if layers is None else _parse_layers(layers)
    if model is not None:
        if hparams:
            raise UsageError(f"{', '.join(hparams)} cannot be set with --model, whose file has its own hyperparameters")
        loaded = Model.load(model, layers=chosen)
        if arch is not None and find_architecture(arch).name != loaded.arch:
            raise UsageError(f"{model} is a {loaded.arch} model, not {arch}")
    elif arch is not None:
        loaded = tiny_model(arch, **hparams)
        loaded = loaded if chosen is None else loaded.only(chosen)
    else:
        raise UsageError("name an architecture, or give --model PATH")
    options = {"n_gpu_layers": n_gpu_layers, **options}
    blueprint = Blueprint(loaded, backend=backend.lower(), pin=split_pairs(pins, "--pin"), **options)
    if output is None:
        print(f"{plan_as_list(blueprint.plan)}\n\n{memory_table(blueprint.memory_needed())}")
    else:
        picture = _render(plan_as_dot(blueprint.plan, loaded.arch, full_colour=full_colour), output.suffix.lower())
        with staged(output) as draft:
            draft.write_bytes(picture)
        print(f"wrote {output}")
    return PASSED


def _parse_layers(text: str) -> set[int]:
    layers: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", item)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"--layers takes numbers and rising ranges, such as 0-1,5, not {item!r}")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return layers


def _render(dot: str, suffix: str) -> bytes:
    if suffix in (".dot", ".gv"):
        return dot.encode()
    if suffix not in (".svg", ".png"):
        raise UsageError(f"-o takes a .dot, .svg or .png file, not {suffix or 'one without a suffix'}")
    program = shutil.which("dot")
    if program is None:
        raise UsageError(f"{suffix} needs Graphviz, whose `dot` is not on PATH; install it, or write a .dot file")
    done = subprocess.run([program, f"-T{suffix[1:]}"], input=dot.encode(), capture_output=True, check=False)
    if done.returncode:
        raise UsageError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
