"""A C program that shows a finding through `llama.h` alone."""

import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvcheck import Case, ContextOptions, Decode, History
from kvcheck.ext import Operation, RightRow, Transcript, write_text
from kvcheck.ext.llama_cpp import MOST_FILLERS
from kvcheck.targets.llama_cpp.backend import Backend, Placement
from kvcheck.targets.llama_cpp.c_calls import assignments, send, statements
from kvcheck.targets.llama_cpp.c_definitions import definitions
from kvcheck.targets.llama_cpp.interface import Interface

_N_EXPECTED = 16
_MAIN = """
// Exits with 0 if llama.cpp behaves. Otherwise it prints FAULT and exits with 1, or crashes.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
{definitions}
static void log_errors(enum ggml_log_level level, const char * text, void * user_data) {{
    (void) user_data;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}}

int main(int argc, char ** argv) {{
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    {placement}
    struct llama_model * model = llama_model_load_from_file(argc > 1 ? argv[1] : "model.gguf", model_params);
    if (!model) return 2;

{body}

    llama_free(ctx);
    puts("ok");
    return 0;
}}
"""


@dataclass(frozen=True)
class CProgram:
    transcript: Transcript
    version: str
    interface: Interface
    placement: Placement

    @property
    def case(self) -> Case:
        return self.transcript.case

    def save(self, folder: Path) -> None:
        """As repro.c, beside model.gguf."""
        text = self._text()
        folder.mkdir(parents=True, exist_ok=True)
        if "path" not in self.case.model:  # a real model is too large to copy, and is named on the command line
            self.case.build_model().save(folder / "model.gguf")
        write_text(folder / "repro.c", text)

    def _text(self) -> str:
        body = textwrap.indent("\n".join(self._body()), "    ")
        failure = self.transcript.failure
        title = f"llama.cpp {self.version}, {self.case.arch}: {failure.message if failure else 'no fault'}"
        placement = "\n    ".join(self._placing())
        feeds = [feed for op in self._sent() if isinstance(op, Decode) for feed in op.feeds]
        most_rows = sum(len(feed.tokens) for feed in feeds) + MOST_FILLERS
        most_seqs = max((len(feed.seqs) for feed in feeds), default=1)
        return "\n".join(_comment(title)) + _MAIN.format(
            definitions=definitions(
                placement + body, most_rows=most_rows, most_seqs=most_seqs, send=send(self.interface)
            ),
            placement=placement,
            body=body,
        )

    def _placing(self) -> Iterator[str]:
        placement = self.placement
        if not placement.devices:
            yield from ("ggml_backend_dev_t cpu_alone[] = {NULL};", "model_params.devices = cpu_alone;")
            return
        if placement.devices[0].startswith("RPC"):
            yield 'add_rpc_servers(getenv("LLAMA_ARG_RPC"));'
        devices = "".join(f'ggml_backend_dev_by_name("{name}"), ' for name in placement.devices)
        yield f"ggml_backend_dev_t devices[] = {{{devices}NULL}};"
        for i, name in enumerate(placement.devices):
            yield f'if (!devices[{i}]) return puts("there is no {name}"), 2;'
        yield "model_params.devices = devices;"
        yield f"model_params.n_gpu_layers = {placement.n_gpu_layers};"
        yield f"model_params.split_mode = LLAMA_SPLIT_MODE_{placement.split_mode.upper()};"
        if placement.tensor_split:
            yield f"static const float shares[128] = {{{', '.join(map(str, placement.tensor_split))}}};"
            yield "model_params.tensor_split = shares;"

    def _body(self) -> Iterator[str]:
        calls = list(self._calls())
        yield "struct llama_context_params params = llama_context_default_params();"
        yield from assignments(self.interface, self.case.memory_options)
        yield "struct llama_context * ctx = llama_init_from_model(model, params);"
        yield "CHECK(ctx);"
        if any("(mem" in line for line in calls):
            yield "llama_memory_t mem = llama_get_memory(ctx);"
        snapshots = dict.fromkeys(re.findall(r"^(saved\d+|damaged) =", "\n".join(calls), re.MULTILINE))
        if snapshots:
            yield f"static struct bytes {', '.join(snapshots)};"
        yield ""
        yield from calls

    def _sent(self) -> list[Operation]:
        return [each.op for each in self.transcript.sent]

    def _calls(self) -> Iterator[str]:
        for before, op, is_accepted in self.transcript.sent:
            yield from statements(self.interface, before, op, accepted=is_accepted)
        for seq, bounds in self.transcript.bounds().items():
            for name, (first, last) in bounds.items():
                call = f"llama_memory_{name}(mem, {seq})"
                yield (
                    f"CHECK({call} == {first});" if first == last else f"CHECK({call} >= {first} && {call} <= {last});"
                )
        if row := self.transcript.row():
            yield from self._logits(row)

    def _logits(self, row: RightRow) -> Iterator[str]:
        model, options = self.case.build_model(), self.case.memory_options
        repeats = _repeats(self._sent(), row.route.ops) and options == ContextOptions()
        yield f"// Sequence {row.seq}, at position {row.pos}."
        yield f"const float * logits = llama_get_logits_ith(ctx, {row.index});"
        if not repeats or row.exact is None:
            how = "decodes, removals and shifts" if row.route.earlier else "one batch"
            yield f"\n// The same history by a simpler route: {how} of one sequence, in a fresh context."
            yield from assignments(self.interface, row.route_options, options)
            yield "struct llama_context * fresh = llama_init_from_model(model, params);"
            for op in row.route.ops:
                yield from statements(self.interface, History.empty(model, row.route_options), op, "fresh")
            wanted = f"llama_get_logits_ith(fresh, -1), {model.n_vocab}"
            yield f'CHECK(distance("the fresh context", logits, {wanted}) <= {row.tolerance:.2g});'
        if row.exact is not None and (repeats or row.route.earlier):  # a route that has edits could share the fault
            yield f"\n// The first {_N_EXPECTED} logits, as kvcheck's float64 reference implementation computes them."
            values = row.exact[:_N_EXPECTED]
            line = f"const float expected[] = {{{', '.join(f'{value:.8g}' for value in values)}}};"
            yield from textwrap.wrap(line, 112, subsequent_indent="    ")
            yield f'CHECK(distance("the reference", logits, expected, {len(values)}) <= {row.tolerance:.2g});'


def command(backend: Backend, case: Case, folder: Path) -> str:
    """Compiles and runs the program, in its folder."""
    include, lib = backend.build.header.parent, backend.build.library.parent
    includes = [each for each in (include, include.parent / "ggml" / "include") if each.is_dir()]
    flags = [*(f"-I{each}" for each in includes), f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama", "-lggml"]
    flags += ["-lggml-base"] if backend.is_rpc else []
    run = backend.reproducers_command("./repro", folder)
    run += [str(Path(case.model["path"]).resolve())] if "path" in case.model else []
    return f"cc repro.c {shlex.join(flags)} -lm -o repro && {shlex.join(run)}"


def _repeats(sent: list[Operation], route: tuple[Operation, ...]) -> bool:
    """Whether the route is, call for call, of the kinds that the case made on one sequence."""
    alone = len({seq for op in sent for seq in op.ids()}) == 1
    return alone and [op.name for op in sent] == [op.name for op in route]


def _comment(text: str) -> list[str]:
    """A backslash or a trigraph at the end of a line would carry the comment into the code."""
    return textwrap.wrap(re.sub(r"[^ -~]|[\\?]", " ", text), 117, initial_indent="// ", subsequent_indent="// ")
