"""The command line's arguments. The work is in `commands`, imported late so that `--help` is quick."""

import importlib
import os
import signal
import sys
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

_TARGETS = "From `kvcheck targets`, or module:attribute. Default: llama.cpp if a build is named, else engine."
Target = Annotated[list[str] | None, Option(metavar="NAME", help=_TARGETS)]
With = Annotated[list[str] | None, Option("--with", metavar="NAME=VALUE", help="An argument of the target.")]
Url = Annotated[str | None, Option("--url", metavar="URL", help="For --target openai: a server that you run.")]
Backend = Annotated[str | None, Option(metavar="NAME", help="One of the target's devices.")]
Lib = Annotated[list[str] | None, Option(metavar="PREFIX", help="A llama.cpp install or build folder.")]
BaselineWith = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="An argument in which the baseline differs.")
]
BaselineLib = Annotated[list[str] | None, Option(metavar="PREFIX", help="An older build. Only what it lacks is new.")]
BaselinePython = Annotated[list[str] | None, Option(metavar="PATH", help="The same, for an engine in Python.")]
Timeout = Annotated[float, Option(metavar="SECONDS", min=0.1, help="When a step counts as hung.")]
InProcess = Annotated[bool, Option("--in-process", help="Start no worker, as for a debugger. A crash ends the run.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter or context option.")]
ModelPath = Annotated[list[Path] | None, Option(metavar="PATH", help="A real GGUF file or Hugging Face folder.")]
Known = Annotated[list[Path] | None, Option(metavar="FILE", help="Accepted findings, which leave the exit status 0.")]
Strict = Annotated[bool, Option("--strict", help="Also try the target's quirks, and count them as findings.")]
SelfReplay = Annotated[bool, Option("--self-replay", help="Judge by self-replay even where there is an exact oracle.")]
Out = Annotated[Path, Option(metavar="DIR", help="Gets a folder for each finding.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write a JSON report.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a self-contained HTML report.")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Write a Markdown summary, as for a CI job's page.")]
Verbose = Annotated[bool, Option("--verbose", help="Also print the tables, the quirks and what was never tried.")]
_BUILDS = "A llama.cpp install or build folder. Give several, oldest first, to see which have the fault."
_PYTHONS = "The same, for an engine in Python: the interpreter of an environment that has it."
_EXAMPLES = "Drawn cases for each architecture. Fewer than the default (mostly 64) leave out the short cases."

_ONCE = ("target", "lib", "baseline_lib", "baseline_python", "model", "known")
"""They say what is checked, so a second must not silently replace the first. They are parsed as lists to see that."""
_BAD_USE, _CANNOT_BISECT = 2, 125


def _call(command: str, arguments: dict[str, Any]) -> None:
    is_bisecting = arguments.pop("bisect", False)
    for name in arguments.keys() & _ONCE:
        arguments[name], *others = dict.fromkeys(arguments[name] or [None])
        if others or arguments[name] == "":  # as from a shell variable that is not set
            hint = " To compare two builds, name the older with --baseline-lib." if name == "lib" else ""
            problem = f"is given twice, and only one can count.{hint}" if others else "is empty"
            print(f"kvcheck: --{name.replace('_', '-')} {problem}", file=sys.stderr)
            raise typer.Exit(_CANNOT_BISECT if is_bisecting else _BAD_USE)
    status = importlib.import_module("kvcheck.commands").call(command, arguments)
    raise typer.Exit(_CANNOT_BISECT if is_bisecting and status == _BAD_USE else status)


@app.command()
def run(
    archs: Annotated[
        list[str] | None,
        Argument(metavar="[ARCH]...", help="Names, patterns such as 'qwen*', or all. Default: one of each kind."),
    ] = None,
    target: Target = None,
    arguments: With = None,
    backend: Backend = None,
    lib: Lib = None,
    baseline_with: BaselineWith = None,
    baseline_lib: BaselineLib = None,
    baseline_python: BaselinePython = None,
    url: Url = None,
    model: ModelPath = None,
    settings: Settings = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed draws the same cases.")] = 0,
    quick: Annotated[bool, Option("--quick", help="Only the catalogue and the short cases: no seed matters.")] = False,
    stages: Annotated[str | None, Option(metavar="LIST", help="Any of catalogue,short,drawn.  [default: all]")] = None,
    examples: Annotated[int | None, Option(metavar="N", min=1, help=_EXAMPLES)] = None,
    time: Annotated[float | None, Option(metavar="SECONDS", min=0.001, help="For all architectures together.")] = None,
    jobs: Annotated[str, Option(metavar="N", help="Worker processes, or auto: one for each core.")] = "auto",
    resume: Annotated[bool, Option("--resume", help="Go on from where the same command was stopped.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Run only share I of N of the cases.")] = "1/1",
    length: Annotated[int, Option(metavar="N", help="The most moves in a case.")] = 16,
    timeout: Timeout = 60,
    in_process: InProcess = False,
    strict: Strict = False,
    self_replay: SelfReplay = False,
    known: Known = None,
    write_known: Annotated[Path | None, Option(metavar="FILE", help="Add the new findings to this file.")] = None,
    out: Out = Path("kvcheck-findings"),
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
    summary: Summary = None,
    verbose: Verbose = False,
) -> None:
    """Fuzz an engine's memory, and shrink each failure to a case file."""
    _call("run", locals())


@app.command()
def replay(
    paths: Annotated[list[Path], Argument(metavar="CASE...", help="Case files, or folders of them.")],
    bisect: Annotated[bool, Option("--bisect", help="For `git bisect run`: exit 125 in place of 2.")] = False,
    target: Target = None,
    arguments: With = None,
    backend: Backend = None,
    libs: Annotated[list[str] | None, Option("--lib", metavar="PREFIX", help=_BUILDS)] = None,
    pythons: Annotated[list[str] | None, Option("--python", metavar="PATH", help=_PYTHONS)] = None,
    baseline_with: BaselineWith = None,
    baseline_lib: BaselineLib = None,
    baseline_python: BaselinePython = None,
    url: Url = None,
    model: ModelPath = None,
    settings: Settings = None,
    timeout: Timeout = 60,
    in_process: InProcess = False,
    strict: Strict = False,
    self_replay: SelfReplay = False,
    known: Known = None,
    out: Out = Path("kvcheck-findings"),
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
    summary: Summary = None,
) -> None:
    """Run stored cases, each followed by a probe of every live sequence."""
    _call("replay", locals())


@app.command()
def reuse(
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="From `kvcheck list`.  [default: gemma3]")] = None,
    target: Annotated[list[str] | None, Option(metavar="NAME", help="A server from `kvcheck targets`.")] = None,
    arguments: With = None,
    backend: Backend = None,
    lib: Lib = None,
    url: Url = None,
    model: ModelPath = None,
    like: Annotated[
        Path | None, Option(metavar="FILE", help="A tiny model like this one, with its real window.")
    ] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="An option of the server.")] = None,
    time: Annotated[float, Option(metavar="SECONDS", min=0.001, help="When to stop trying options.")] = 50,
    timeout: Timeout = 60,
    html: Annotated[Path | None, Option(metavar="FILE", help="Draw each request's reused tokens as a bar.")] = None,
) -> None:
    """Play real conversations to a server, show how much of each it reuses, and name the options that help."""
    _call("reuse", locals())


@app.command()
def merge(
    paths: Annotated[list[Path], Argument(metavar="REPORT.json...")],
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
    summary: Summary = None,
    verbose: Verbose = False,
) -> None:
    """Make one report, and one exit status, from the JSON reports of several shards or runs."""
    _call("merge", locals())


@app.command()
def make(
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="A .gguf file, or a Hugging Face folder.")],
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="From `kvcheck list`, unless --like is given.")] = None,
    like: Annotated[Path | None, Option(metavar="FILE", help="Shrink this config.json or GGUF header.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A hyperparameter.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same bytes.")] = 0,
    dtype: Annotated[
        str, Option(metavar="TYPE", help="f32, f16, bf16, or a GGUF type such as q8_0 or q4_k_m.")
    ] = "f32",
    says: Annotated[str | None, Option(metavar="TEXT", help="Answer any prompt with this text, and end.")] = None,
    vision: Annotated[bool, Option("--vision", help="Add an image encoder to gemma3 or qwen3vl.")] = False,
    adapter: Annotated[bool, Option("--adapter", help="Write a LoRA adapter for the model, not the model.")] = False,
    adapter_seed: Annotated[int | None, Option(metavar="N", help="The same, for another adapter than 0.")] = None,
    keep_tokenizer: Annotated[bool, Option("--keep-tokenizer", help="Keep that of --like, and its template.")] = False,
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
def targets(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show the targets, with their arguments and devices, and the version of each engine that is here."""
    _call("targets", locals())


@app.command()
def graph(
    arch: Annotated[str | None, Argument(metavar="[ARCH]", help="An architecture, unless --model is given.")] = None,
    model: ModelPath = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Draw it: .dot, .svg or .png.")
    ] = None,
    layers: Annotated[str | None, Option(metavar="LIST", help="Load only these layers, such as 0-1,5.")] = None,
    backend: Annotated[str, Option(metavar="NAME", help="cpu, cuda or simulated.")] = "cpu",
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
    try:
        app(prog_name="kvcheck")
    except SystemExit as end:  # git would take the parser's own status to mean a bad commit
        sys.exit(_CANNOT_BISECT if end.code == _BAD_USE and "--bisect" in sys.argv else end.code)
