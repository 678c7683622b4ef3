"""The command line's arguments. The work is in `commands`, imported late so that `--help` is quick."""

import importlib
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Property-based tests for the memory caches of language-model engines.\n\n"
    "Exit status: 0 passed, 1 findings, 2 bad use or set-up.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Arch = Annotated[str, Argument(metavar="ARCH", help="An architecture from `kvcheck list`.")]
Target = Annotated[str, Option(metavar="NAME", help="engine, llama.cpp, or module:attribute for your own.")]
Backend = Annotated[str, Option(metavar="NAME", help="cpu, cuda or simulated.")]
Lib = Annotated[str | None, Option(metavar="PREFIX", help="A llama.cpp install or build folder.")]
Timeout = Annotated[float, Option(metavar="SECONDS", min=0.1, help="When a case in a worker process counts as hung.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter or context option.")]


def _call(command: str, arguments: dict[str, Any]) -> None:
    raise typer.Exit(importlib.import_module("kvcheck.commands").call(command, arguments))


@app.command()
def run(
    archs: Annotated[
        list[str] | None, Argument(metavar="[ARCH]...", help="Default: one of each kind of memory.")
    ] = None,
    target: Target = "engine",
    backend: Backend = "cpu",
    lib: Lib = None,
    settings: Settings = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed draws the same cases.")] = 0,
    examples: Annotated[int | None, Option(metavar="N", min=1, help="Cases an architecture.  [default: 100]")] = None,
    time: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="For all architectures together.")] = None,
    jobs: Annotated[int, Option(metavar="N", min=1, max=256, help="Worker processes.")] = 1,
    timeout: Timeout = 60,
    out: Annotated[Path, Option(metavar="DIR", help="Where findings are written.")] = Path("kvcheck-findings"),
) -> None:
    """Fuzz an engine's memory, and shrink each failure to a case file."""
    _call("run", locals())


@app.command()
def replay(
    file: Annotated[Path, Argument(metavar="CASE.json")],
    target: Target = "engine",
    backend: Backend = "cpu",
    lib: Lib = None,
    settings: Settings = None,
    timeout: Timeout = 60,
) -> None:
    """Run one case, then probe every live sequence."""
    _call("replay", locals())


@app.command()
def make(
    arch: Arch,
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="A .gguf file, or a Hugging Face folder.")],
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same bytes.")] = 0,
    dtype: Annotated[str, Option(metavar="TYPE", help="f32, f16, bf16 or q8_0.")] = "f32",
) -> None:
    """Write a tiny model with random weights."""
    _call("make", locals())


@app.command("list")
def list_architectures(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show the architectures, with their memory, oracle and formats."""
    _call("listing", locals())


@app.command()
def graph(
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="An architecture, unless --model is given.")] = None,
    model: Annotated[Path | None, Option(metavar="PATH", help="A GGUF file or Hugging Face folder.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Draw it: .dot, .svg or .png.")
    ] = None,
    layers: Annotated[str | None, Option(metavar="LIST", help="Load only these layers, such as 0-1,5.")] = None,
    backend: Backend = "cpu",
    n_gpu_layers: Annotated[int | None, Option(metavar="N", min=0, help="Put only the last N on the backend.")] = None,
    pins: Annotated[
        list[str] | None, Option("--pin", metavar="PATTERN=BACKEND", help="Place tensors or nodes.")
    ] = None,
    settings: Settings = None,
    full_colour: Annotated[bool, Option("--full-colour", "--full-color", help="Saturated colours.")] = False,
) -> None:
    """Show the scheduled graph: what runs where, and why."""
    _call("graph", locals())


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on tiny matrices, more threads only spin
    app(prog_name="kvcheck")
