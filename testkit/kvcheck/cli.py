"""The command line's arguments. The work is in `commands`, imported late so that `--help` is quick."""

import importlib
import os
import signal
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Property-based tests for the memory caches of language-model engines.\n\n"
    "Exit status: 0 passed, 1 findings, 2 inconclusive, or bad use or set-up.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_TARGETS = (
    "A memory: engine, llama.cpp, transformers, mlx-lm. "
    "A server: server, llama-server, transformers-batching, mlx-lm-server, openai. Or module:attribute."
)
Target = Annotated[str, Option(metavar="NAME", help=_TARGETS)]
Url = Annotated[str | None, Option("--url", metavar="URL", help="For --target openai: a server that you run.")]
Backend = Annotated[str, Option(metavar="NAME", help="cpu, cuda or simulated.")]
Lib = Annotated[str | None, Option(metavar="PREFIX", help="A llama.cpp install or build folder.")]
Timeout = Annotated[float, Option(metavar="SECONDS", min=0.1, help="When a step counts as hung.")]
InProcess = Annotated[bool, Option("--in-process", help="Start no worker, as for a debugger. A crash ends the run.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter or context option.")]
ModelPath = Annotated[Path | None, Option(metavar="PATH", help="A real GGUF file or Hugging Face folder.")]
Known = Annotated[Path | None, Option(metavar="FILE", help="Accepted findings, which leave the exit status 0.")]
Strict = Annotated[bool, Option("--strict", help="Also try the target's quirks, and count them as findings.")]
SelfReplay = Annotated[bool, Option("--self-replay", help="Judge by self-replay even where there is an exact oracle.")]
Out = Annotated[Path, Option(metavar="DIR", help="Gets a folder for each finding.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write a JSON report.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")]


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
    url: Url = None,
    model: ModelPath = None,
    settings: Settings = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed draws the same cases.")] = 0,
    examples: Annotated[int | None, Option(metavar="N", min=1, help="Cases each.  [default: 100 or fewer]")] = None,
    time: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="For all architectures together.")] = None,
    jobs: Annotated[int, Option(metavar="N", min=1, max=256, help="Worker processes.")] = 1,
    shard: Annotated[str, Option(metavar="I/N", help="Run only share I of N of the cases.")] = "1/1",
    length: Annotated[int, Option(metavar="N", help="The most moves in a case.")] = 16,
    timeout: Timeout = 60,
    in_process: InProcess = False,
    strict: Strict = False,
    self_replay: SelfReplay = False,
    known: Known = None,
    write_known: Annotated[Path | None, Option(metavar="FILE", help="Add the new findings to this file.")] = None,
    out: Out = Path("kvcheck-findings"),
    json_file: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Fuzz an engine's memory, and shrink each failure to a case file."""
    _call("run", locals())


@app.command()
def replay(
    file: Annotated[Path, Argument(metavar="CASE.json")],
    target: Target = "engine",
    backend: Backend = "cpu",
    lib: Lib = None,
    url: Url = None,
    model: ModelPath = None,
    settings: Settings = None,
    timeout: Timeout = 60,
    in_process: InProcess = False,
    strict: Strict = False,
    self_replay: SelfReplay = False,
    known: Known = None,
    out: Out = Path("kvcheck-findings"),
    json_file: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Run one case, then probe every live sequence."""
    _call("replay", locals())


@app.command()
def make(
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="A .gguf file, or a Hugging Face folder.")],
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="From `kvcheck list`, unless --like is given.")] = None,
    like: Annotated[Path | None, Option(metavar="FILE", help="Shrink this config.json or GGUF header.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same bytes.")] = 0,
    dtype: Annotated[str, Option(metavar="TYPE", help="f32, f16, bf16 or q8_0.")] = "f32",
    for_mlx_lm: Annotated[bool, Option("--for-mlx-lm", help="Lay the folder out as mlx-lm reads it.")] = False,
    lib: Lib = None,
) -> None:
    """Write a tiny model with random weights."""
    _call("make", locals())


@app.command("list")
def list_architectures(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False, lib: Lib = None) -> None:
    """Show the architectures, with their memory, oracle and formats."""
    _call("listing", locals())


@app.command()
def graph(
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="An architecture, unless --model is given.")] = None,
    model: ModelPath = None,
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
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():  # CI ends a job so: act as on Ctrl-C
        if signal.getsignal(signal.Signals[name]) is signal.SIG_DFL:
            signal.signal(signal.Signals[name], signal.default_int_handler)
    app(prog_name="kvcheck")
