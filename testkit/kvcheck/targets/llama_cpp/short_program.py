"""A reproducer for llama-server that a maintainer can read at a glance: plain HTTP, in the server's own words."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvcheck import Abort, EraseSlot, Outcome, Query, Request, RestoreSlot, SaveSlot, Status, Wait
from kvcheck.ext import Operation, attempts
from kvcheck.targets.llama_cpp.server import fields_of

_PROGRAM = """\
{title!r}

import contextlib, http.client, json, os, pathlib, re, shlex, subprocess, tempfile, time
from types import SimpleNamespace as Record


@contextlib.contextmanager
def started(flags):
    with tempfile.TemporaryDirectory() as folder, (log := pathlib.Path(folder, "log")).open("w") as output:
        command = [*shlex.split(os.environ.get("LLAMA_SERVER", "llama-server")), "--model", {model!r}, *flags.split()]
        command += ["--host", "127.0.0.1", "--port", "0", "--offline", "--slot-save-path", folder]
        environment = {{name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}}
        child = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            while not (up := re.search(rb"listening on http://(\\S+)\\s", log.read_bytes())) and child.poll() is None:
                time.sleep(0.01)
            yield up[1].decode()
        finally:
            time.sleep(0.05)
            status = child.poll()
            child.kill()
            assert status is None, "Died: " + log.read_text(errors="replace")[-2000:]


def post(server, path, body):
    connection = http.client.HTTPConnection(server, timeout=60)
    connection.request("POST", path, json.dumps(body), {{"Content-Type": "application/json"}})
    return connection


class Request:  # it is sent at once, and read later
    def __init__(self, server, prompt, **fields):
        self.query = Record(prompt=prompt, max_tokens=fields["n_predict"])
        self.completions, self.refusal, self.reused = [[] for _ in range(fields.get("n_cmpl", 1))], None, 0
        self.connection = post(server, "/completion", {{"prompt": prompt, **{fixed}, **fields}})

    def read(self):
        for event in (json.loads(row[row.index(b"{{") :]) for row in self.connection.getresponse() if b"{{" in row):
            self.refusal, timings = event.get("error") or event.get("message"), event.get("timings", {{}})
            if (computed := timings.get("prompt_n")) is not None:
                self.reused, self.computed = timings.get("cache_n", len(self.query.prompt) - computed), computed
            for token in event.get("completion_probabilities") or [{{"id": id}} for id in event.get("tokens", ())]:
                top = [-1e9 if each["logprob"] is None else each["logprob"] for each in token.get("top_logprobs", ())]
                self.completions[event["index"]].append(Record(id=token["id"], logprob=token.get("logprob"), top=top))
        return self

    def text(self, index=0):
        return (*self.query.prompt, *(token.id for token in self.completions[index]))
{uncached}

def test_the_fault():
{test}


if __name__ == "__main__":
    test_the_fault()
"""
_UNCACHED = """

def uncached(text, like):{shifts}
    with started({flags!r}) as server:
        return Request(server, text, n_predict=1, temperature=0).read().completions[0][0].top
"""
_SHIFTS = """
    while len(text) >= {n_ctx}:  # a context shift drops the older half
        text = text[{n_dropped} :]"""
_USUAL = {"n_cmpl": 1, "id_slot": -1, "cache_prompt": True}


def fits_a_short_program(outcome: Outcome) -> bool:
    """Whether no step comes in the middle of an answer."""
    return not any(isinstance(step.op, Abort) or getattr(step.op, "steps", None) for step in outcome.sent)


def short_program(
    outcome: Outcome, *, title: str, model: str, flags: str, plain_flags: str, fixed: Mapping[str, Any], shifts_at: int
) -> str:
    """`fixed` goes in every request. `shifts_at` is the size of a context that shifts, or 0."""
    assert outcome.failure is not None
    sent = [step.op for step in outcome.sent if step.status is not Status.REFUSED]
    assertion = outcome.failure.kind.assertion.replace("client.answers", "answers").format(failure=outcome.failure)
    calls = (
        "\n".join(_calls(sent, {each.id: each.n_prompt for each in outcome.served})) or "pass  # it fails as it starts"
    )
    attempt = f"answers = {{}}\nwith started({flags!r}) as server:\n{textwrap.indent(calls, '    ')}\n{assertion}"
    shifts = _SHIFTS.format(n_ctx=shifts_at, n_dropped=(shifts_at - 1) // 2) if shifts_at else ""
    uncached = _UNCACHED.format(shifts=shifts, flags=plain_flags) if "uncached" in assertion else ""
    test = textwrap.indent(attempts(attempt, sent).rstrip(), "    ")
    return _PROGRAM.format(title=title, model=model, fixed=dict(fixed), uncached=uncached, test=test)


def _calls(ops: Sequence[Operation], lengths: Mapping[str, int]) -> Iterator[str]:
    """`lengths` has that of each request's whole prompt."""
    unread: list[str] = []
    for op, following in zip(ops, [*ops[1:], None], strict=False):
        if isinstance(op, Wait):
            yield from (f"answers[{id!r}].read()" for id in unread)
            unread.clear()
        elif isinstance(op, Request):
            if op.after in unread:
                unread.remove(op.after)
                yield f"answers[{op.after!r}].read()"
            is_alone = not unread and isinstance(following, Wait)
            yield f"answers[{op.id!r}] = {_request(op, lengths)}{'.read()' if is_alone else ''}"
            unread += [] if is_alone else [op.id]
        elif isinstance(op, SaveSlot | RestoreSlot | EraseSlot):
            path = f"/slots/{op.slot}?action={op.name.removesuffix('_slot')}"
            body = {"filename": f"{0 if isinstance(op, EraseSlot) else op.file}.bin"}
            yield f"post(server, {path!r}, {body}).getresponse().read()"
    yield from (f"answers[{id!r}].read()" for id in unread)


def _request(op: Request, lengths: Mapping[str, int]) -> str:
    prompt = [*map(str, op.prompt)]
    if op.after is not None:
        end = lengths[op.id] - len(op.prompt) if op.drop and op.id in lengths else None
        prompt.insert(0, f"*answers[{op.after!r}].text()" + ("" if end is None else f"[:{end}]"))
    fields = fields_of(Query(op.id, (), op.max_tokens, op.n, op.seed, slot=op.slot, cache=op.cache))
    words = [f"{name}={value}" for name, value in fields.items() if _USUAL.get(name) != value]
    return f"Request(server, [{', '.join(prompt)}], {', '.join(words)})"
