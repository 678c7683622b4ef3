"""A short program on vLLM's public API: the calls that a case makes of `LLMEngine`, and what must then hold."""

import contextlib
import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm import EngineArgs

from kvcheck import Failure, Outcome, Query, Reset, Status, Update
from kvcheck.ext import N_TOP, Client, write_text
from kvcheck.targets.vllm.resting import STEPS_TO_IDLE
from kvcheck.targets.vllm_engine.host import ENVIRONMENT
from kvcheck.targets.vllm_engine.server import SAMPLING, EngineServer, prompt_of, sampling_of

_PROGRAM = '''\
"""Written for vLLM {version}. It fails if the fault shows."""

import os

import torch

os.environ.update({environment})
if not torch.cuda.device_count():
    import cardless, interpreter  # beside this file: they run the GPU model runner under Triton's interpreter

    interpreter.adjust_the_interpreter()

from vllm import LLM, EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
{seeing}
SAMPLING = {sampling}
model = {model}
options = {options}
engine = LLMEngine.from_engine_args(EngineArgs(**model, **options{transfer}))
prompts, outputs, completions = {{}}, {{}}, {{}}


def request(id, prompt, priority=0, **sampling):
    prompts[id] = prompt
    engine.add_request(id, prompt, SamplingParams(**SAMPLING, **sampling), priority=priority)


def step(n=1):
    for _ in range(n):
        for output in engine.step():
            outputs[output.request_id] = output
            completions.setdefault(output.request_id, {{}}).update({{each.index: each for each in output.outputs}})


def finish():
    for _ in range({patience}):
        if not engine.has_unfinished_requests():
            return
        step()
    raise TimeoutError("a request has not ended in {patience} steps")


{calls}
{assertion}'''
_SEEING = """
from seeing import let_see, with_images  # beside this file

let_see{sight}"""
_PLAIN = (
    *("model", "hf_overrides", "dtype", "enforce_eager", "gpu_memory_utilization"),
    *("skip_tokenizer_init", "skip_mm_profiling"),
)
_IN_ONE_PASS = """
engine.engine_core.shutdown()
plain = LLM(**model, enable_prefix_caching=False, max_model_len=options["max_model_len"] + 1, max_num_seqs=1)
prompt = outputs[{failure.request!r}].prompt_token_ids
for completion in completions[{failure.request!r}].values():
    text = prompts[{failure.request!r}] | {{"prompt_token_ids": [*prompt, *completion.token_ids]}}
    (one_pass,) = plain.generate(text, SamplingParams(max_tokens=1, prompt_logprobs={n_top}, detokenize=False))
    for i, pair in enumerate(zip(completion.logprobs, one_pass.prompt_logprobs[len(prompt) :])):
        got, wanted = (sorted((each.logprob for each in top.values()), reverse=True) for top in pair)
        error = max(abs(one - other) for one, other in zip(got, wanted))
        assert error <= {failure.allowed:.2g}, f"token {{i + 1}} has logprobs {{got}}, and in one pass {{wanted}}"
"""
_REUSED = "reused = outputs[{failure.request!r}].num_cached_tokens\n"
_ASSERTIONS = {
    "wrong logits": _IN_ONE_PASS,
    "lost hit": _REUSED + "assert reused >= {failure.allowed}, reused\n",
    "stale hit": _REUSED + "assert reused <= {failure.allowed}, reused\n",
    "wrong reuse": _REUSED + "assert reused <= {failure.allowed}, reused\n",
}
_AT_REST = f"""\
step({STEPS_TO_IDLE})
if engine.engine_core.engine_core.scheduler.has_requests():
    raise TimeoutError("every request has ended, but the engine does not come to rest")
"""


class _Recorder:
    """A server that notes each call as a line of the program."""

    def __init__(self, server: EngineServer) -> None:
        self.counts, self.close = server.counts, server.close
        self._server, self._lines, self._n_noted = server, list[str](), 0

    def send(self, query: Query) -> None:
        sampling = sampling_of(query) | ({"priority": query.priority} if query.priority else {})
        keywords = ", ".join(f"{name}={value}" for name, value in sampling.items())
        prompt = f"with_images({prompt_of(query)}, {query.images})" if query.images else prompt_of(query)
        if self._server.takes(query):
            self._note(f"request({query.id!r}, {prompt}, {keywords})")
        self._server.send(query)

    def step(self) -> list[Update]:
        return self._server.step()

    def abort(self, id: str) -> None:
        self._note(f"engine.abort_request([{id!r}])")
        self._server.abort(id)

    def reset(self) -> None:
        self._note(f"engine.reset_prefix_cache({self._server.preempts}, reset_connector=True)")
        self._server.reset()

    def lines(self) -> Iterator[str]:
        for line in (*self._lines, "finish()"):
            yield textwrap.fill(line, 120, subsequent_indent="    ", break_on_hyphens=False)

    def _note(self, line: str) -> None:
        n_steps, self._n_noted = self._server.n_steps - self._n_noted, self._server.n_steps
        self._lines += [f"step({n_steps})", line] if n_steps else [line]


def write_program(server: EngineServer, sight: tuple[str, int], version: str, outcome: Outcome, folder: Path) -> str:
    """The case runs once more, since only the engine knows how many steps each wait takes."""
    recorder, failure = _Recorder(server), outcome.failure
    assert failure is not None
    client = Client(recorder)
    with contextlib.closing(server), contextlib.suppress(Exception):  # it is expected to fail
        for step in outcome.sent:
            if not isinstance(step.op, Reset):
                getattr(client, step.op.name)(**step.op.to_json())
            elif step.status is not Status.REFUSED:
                recorder.reset()
    defaults = {field.name: field.default for field in dataclasses.fields(EngineArgs)}
    arguments = {name: _relative(value, folder) for name, value in server.arguments.items() if value != defaults[name]}
    transfer = arguments.pop("kv_transfer_config", None)
    program = _PROGRAM.format(
        version=version,
        environment=_written(ENVIRONMENT),
        seeing=_SEEING.format(sight=sight) if sight[1] else "",
        sampling=SAMPLING,
        model=_written({name: value for name, value in arguments.items() if name in _PLAIN}),
        options=_written({name: value for name, value in arguments.items() if name not in _PLAIN}),
        transfer=f", kv_transfer_config=KVTransferConfig(**{_written(transfer)})" if transfer else "",
        patience=20 + 2 * sum(answer.query.n * answer.query.length for answer in client.answers.values()),
        calls="\n".join(recorder.lines()),
        assertion=_assertion(failure),
    )
    write_text(folder / "reproduce.py", program)
    for name in ("cardless.py", "interpreter.py", *(["seeing.py"] if sight[1] else [])):
        write_text(folder / name, Path(__file__).with_name(name).read_text(encoding="utf-8"))
    return "python reproduce.py"


def _assertion(failure: Failure) -> str:
    if "come to rest" in failure.message:
        return _AT_REST
    return _ASSERTIONS.get(failure.kind, "").format(failure=failure, n_top=N_TOP)


def _relative(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: _relative(each, folder) for name, each in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).parent == folder else value


def _written(values: Mapping[str, Any]) -> str:
    return "{\n" + "".join(f"    {name!r}: {value!r},\n" for name, value in values.items()) + "}"
