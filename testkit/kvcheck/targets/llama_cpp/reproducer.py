"""A C program that shows a finding through `llama.h` alone."""

import functools
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Kind, Outcome, Status
from kvcheck.native.build import Build
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.contract import Duty, judge, pos_min_range
from kvcheck.oracle.history import Entry, History, Record, additions, distinct_additions
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.replay_plan import MOST_FILLERS, Planner, plain_options
from kvcheck.oracle.tolerance import tolerance
from kvcheck.targets.llama_cpp.c_calls import assignments, send, statements
from kvcheck.targets.llama_cpp.c_definitions import definitions
from kvcheck.targets.llama_cpp.interface import Interface
from kvcheck.targets.protocol import Capabilities
from kvengine.ext import HostArray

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
class Program:
    case: Case
    outcome: Outcome
    """If it has no failure, the program checks the last step in every way, and passes."""
    version: str
    interface: Interface
    capabilities: Capabilities
    n_gpu_layers: int

    def save(self, folder: Path) -> None:
        """As repro.c, beside model.gguf."""
        text = self._text()
        folder.mkdir(parents=True, exist_ok=True)
        if "path" not in self.case.model:  # a real model is too large to copy, and is named on the command line
            self.case.build_model().save(folder / "model.gguf")
        (folder / "repro.c").write_text(text, encoding="utf-8")

    def _text(self) -> str:
        body = textwrap.indent("\n".join(self._body()), "    ")
        failure = self.outcome.failure
        title = f"llama.cpp {self.version}, {self.case.arch}: {failure.message if failure else 'no fault'}"
        on_cpu = "ggml_backend_dev_t cpu_alone[] = {NULL};\n    model_params.devices = cpu_alone;"
        feeds = [feed for op in self._sent() if isinstance(op, Decode) for feed in op.feeds]
        most_rows = sum(len(feed.tokens) for feed in feeds) + MOST_FILLERS
        most_seqs = max((len(feed.seqs) for feed in feeds), default=1)
        return "\n".join(_comment(title)) + _MAIN.format(
            definitions=definitions(body, most_rows=most_rows, most_seqs=most_seqs, send=send(self.interface)),
            placement=f"model_params.n_gpu_layers = {self.n_gpu_layers};" if self.n_gpu_layers else on_cpu,
            body=body,
        )

    def _body(self) -> Iterator[str]:
        calls = list(self._calls())
        yield "struct llama_context_params params = llama_context_default_params();"
        yield from assignments(self.interface, self.case.context)
        yield "struct llama_context * ctx = llama_init_from_model(model, params);"
        yield "CHECK(ctx);"
        if any("(mem" in line for line in calls):
            yield "llama_memory_t mem = llama_get_memory(ctx);"
        if snapshots := dict.fromkeys(re.findall(r"^(saved\d+|damaged) =", "\n".join(calls), re.MULTILINE)):
            yield f"static struct bytes {', '.join(snapshots)};"
        yield ""
        yield from calls

    def _sent(self) -> list[Operation]:
        return [step.op for step in self.outcome.sent]

    def _calls(self) -> Iterator[str]:
        failure = self.outcome.failure
        refused = failure is not None and failure.after_refusal
        before = after = History.empty(self.case.build_model(), self.case.context)
        planner = Planner(self.case, functools.partial(self.capabilities.objection, strict=self.case.strict))
        model, last = exact_model(self.case), None
        exact: dict[Record, HostArray] = {}
        for step in self.outcome.sent:
            before, verdict = after, judge(after, step.op)
            accepted = step.status is Status.ACCEPTED or (step.status is Status.FAILED and not refused)
            accepted &= verdict.duty is not Duty.MUST_REFUSE
            yield from statements(self.interface, before, step.op, accepted)
            after, last = verdict.after if accepted else before, step.op if accepted else None
            for past, new in distinct_additions(before, last, after) if isinstance(last, Decode) else ():
                planner.plan(past, new)
                if model and self.outcome.other_arithmetic is None:
                    exact.update(zip((entry.record for entry in new), reference_logits(model, past, new), strict=True))
        if failure is None or failure.kind is Kind.WRONG_BOUNDS:
            yield from self._bounds(after)
        if isinstance(last, Decode) and (failure is None or failure.kind is Kind.WRONG_LOGITS):
            yield from self._logits(before, last, after, planner, exact)

    def _bounds(self, history: History) -> Iterator[str]:
        yield ""
        for seq in sorted({seq for op in self._sent() for seq in op.ids()} & set(range(len(history.seqs)))):
            (first, last), lowest = pos_min_range(history, seq), f"llama_memory_seq_pos_min(mem, {seq})"
            yield f"CHECK(llama_memory_seq_pos_max(mem, {seq}) == {history.seqs[seq].next_pos - 1});"
            between = f"{lowest} == {first}" if first == last else f"{lowest} >= {first} && {lowest} <= {last}"
            yield f"CHECK({between});"

    def _logits(
        self, before: History, op: Decode, after: History, planner: Planner, exact: Mapping[Record, HostArray]
    ) -> Iterator[str]:
        if (found := self._row(before, op, after)) is None:
            return
        row, seq, entry = found
        measured = self.outcome.failure and self.outcome.failure.allowed
        allowed = f"{measured or tolerance(after, after.seqs[seq], self.capabilities.arithmetic):.2g}"
        route = planner.route(entry.record)
        plain = plain_options(self.case, route.ops)
        repeats = _repeats(self._sent(), route.ops) and self.case.context == ContextOptions()
        yield f"const float * logits = llama_get_logits_ith(ctx, {row}); // sequence {seq}, position {entry.pos}"
        if not repeats or not exact:
            how = "decodes, removals and shifts" if route.earlier else "one batch"
            yield f"\n// The same history by a simpler route: {how} of one sequence, in a fresh context."
            yield from assignments(self.interface, plain, self.case.context)
            yield "struct llama_context * fresh = llama_init_from_model(model, params);"
            for each in route.ops:
                yield from statements(self.interface, History.empty(before.model, plain), each, True, "fresh")
            wanted = f"llama_get_logits_ith(fresh, -1), {before.model.n_vocab}"
            yield f'CHECK(distance("the fresh context", logits, {wanted}) <= {allowed});'
        if exact and (repeats or route.earlier):  # a route that has edits could share the fault
            yield f"\n// The first {_N_EXPECTED} logits, as kvcheck's float64 reference implementation computes them."
            values = exact[entry.record][:_N_EXPECTED]
            line = f"const float expected[] = {{{', '.join(f'{value:.8g}' for value in values)}}};"
            yield from textwrap.wrap(line, 112, subsequent_indent="    ")
            yield f'CHECK(distance("the reference", logits, expected, {len(values)}) <= {allowed});'

    def _row(self, before: History, op: Decode, after: History) -> tuple[int, int, Entry] | None:
        """The row that was wrong, or else the last; with its sequence and token."""
        added = {(feed, seq): new for feed, seq, _, new in additions(before, op, after)}
        rows = [
            (row, seq, added[i, seq][j])
            for row, (i, j) in enumerate(op.order())
            if op.wants_logits(i, j)
            for seq in op.feeds[i].seqs
        ]
        failure = self.outcome.failure
        wrong = failure and (failure.seq, failure.pos, failure.patch)
        named = [(row, seq, entry) for row, seq, entry in rows if (seq, entry.pos, entry.record.place) == wrong]
        return (named or rows)[-1] if rows else None


def command(build: Build, case: Case) -> str:
    """Compiles and runs the program, in its folder."""
    include, lib = build.header.parent, build.library.parent
    folders = [folder for folder in (include, include.parent / "ggml" / "include") if folder.is_dir()]
    flags = [*(f"-I{folder}" for folder in folders), f"-L{lib}", f"-Wl,-rpath,{lib}"]
    run = ["./repro", *([str(Path(case.model["path"]).resolve())] if "path" in case.model else [])]
    return f"cc repro.c {shlex.join(flags)} -lllama -lggml -lm -o repro && {shlex.join(run)}"


def _repeats(sent: list[Operation], route: tuple[Operation, ...]) -> bool:
    """Whether the route is, call for call, of the kinds that the case made on one sequence."""
    alone = len({seq for op in sent for seq in op.ids()}) == 1
    return alone and [op.name for op in sent] == [op.name for op in route]


def _comment(text: str) -> list[str]:
    """A backslash or a trigraph at the end of a line would carry the comment into the code."""
    return textwrap.wrap(re.sub(r"[^ -~]|[\\?]", " ", text), 117, initial_indent="// ", subsequent_indent="// ")
