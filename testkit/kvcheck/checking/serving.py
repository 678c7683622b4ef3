"""Running one case against a server, and judging each request as it ends."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Cause, Extremes, Kind, Outcome, Served, Status, Step, Tally
from kvcheck.cases.requests import Action, Request, ServingOp, Wait
from kvcheck.checking.answers import breach
from kvcheck.checking.calibration import once
from kvcheck.checking.guard import Failed, Watcher, aside, guarded
from kvcheck.checking.judges import ExactJudge, Judge, Mark, UncachedJudge
from kvcheck.errors import CaseError, Unsupported, UsageError
from kvcheck.explain.answers import explain_token
from kvcheck.oracle.choice import exact_model
from kvcheck.targets.serving.client import Answer, Breach, Client, Declined, Died, Stuck
from kvcheck.targets.serving.protocol import ServingTarget
from kvcheck.targets.serving.setup import options_of

REQUESTS, HITS = "requests", "hits"
_PROBE = "full"


def run_serving_case(target: ServingTarget, case: Case, explain: bool, watch: Watcher) -> Outcome:
    """Run the case's operations, and then a request of the server's full size."""
    if stray := [op.name for op in case.ops if not isinstance(op, ServingOp)]:
        raise UsageError(f"{target.name} is a server, and {stray[0]} is a call of a memory; choose another --target")
    try:
        if not any(isinstance(op, Request) for op in case.ops):
            raise Unsupported("the case has no request")
        check = _Check(target, case, explain, watch)
        outcome = check.run()
        if outcome.failure and outcome.failure.kind is Kind.WRONG_LOGITS and check.has_other_arithmetic():
            if "cache" not in check.features.fields:
                raise Unsupported("the server computes this model differently, and cannot leave its cache out")
            again = _Check(target, dataclasses.replace(case, self_replay=True), explain, watch)
            return dataclasses.replace(again.run(), other_arithmetic=())
        return outcome
    except Unsupported as reason:
        return Outcome(unsupported=str(reason))


class _WorkerJudge:
    """The worker has compared each token's reads exactly, and would have raised."""

    disturbs = False

    def marks(self, answer: Answer, index: int) -> Iterator[Mark]:
        return (Mark(i, 0, 0, 1) for i in range(len(answer.completions[index])))


class _Check:
    def __init__(self, target: ServingTarget, case: Case, explain: bool, watch: Watcher) -> None:
        self._target, self._case, self._explain, self._watch = target, case, explain, watch
        self._model, self._exact, self._options = case.build_model(), exact_model(case), options_of(target, case)
        self.features = target.features(self._model, self._options)
        self._steps: list[Step] = []
        self._made: set[str | None] = set()
        self._answers: dict[str, Answer] = {}
        """The case's own: a judge may send more."""
        self._ended: dict[str, int] = {}
        """The step at which each did."""
        self._tally, self._most_open = Tally(), 0

    def run(self, *, probe: bool = True) -> Outcome:
        failure, counts = None, Counter[str]()
        try:
            server = _guarded(self._target.start, self._model, self._options)
            with contextlib.closing(server):
                self._serve(Client(server), probe)
                counts.update(server.counts())
        except Failed as failed:
            failure = failed.failure
        served = tuple(_summary(answer, self._ended.get(id)) for id, answer in self._answers.items())
        counts.update({REQUESTS: len(served), HITS: sum(bool(each.reused) for each in served)})
        return Outcome(tuple(self._steps), failure, self._tally, frozenset(+counts), counts=counts, served=served)

    def has_other_arithmetic(self) -> bool:
        """Whether even a prompt of a few tokens, on a new server with the default options, is off."""
        if not self._exact or self.features.shares_arithmetic:
            return False
        length = min([4, *(window.size for window in self._model.memory_spec.windows)])
        request = Request(_PROBE, self._filler(length), cache="cache" not in self.features.fields)
        plain = _Check(
            self._target,
            dataclasses.replace(self._case, ops=(request,), context=ServerOptions()),
            False,
            lambda event: None,
        )
        with aside(self._watch, plain._case):
            failure = once(self._target, self._model, _PROBE, lambda: plain.run(probe=False).failure)
        return failure is not None and failure.kind is Kind.WRONG_LOGITS

    def _serve(self, client: Client, probe: bool) -> None:
        self._client, features = client, self.features
        if features.as_worker:
            self._judge: Judge = _WorkerJudge()
        elif self._exact:
            self._judge = ExactJudge(self._exact, features)
        else:
            self._judge = UncachedJudge(self._model, features, client)
        for op in self._case.ops:
            self._step(op)
        if len(self._ended) < len(self._answers):
            self._step(Wait(), probe=True)
        if self._judge.disturbs:
            self._step(Wait(), probe=True, late=True)
        if probe:
            id = _PROBE + "+" * max(map(len, self._answers)) if _PROBE in self._answers else _PROBE
            self._step(Request(id, self._filler(max(features.capacity - 1, 1))), probe=True)
            self._step(Wait(), probe=True)

    def _filler(self, length: int) -> tuple[int, ...]:
        return tuple((7 + 37 * i) % min(self._model.n_vocab, 127) for i in range(length))

    def _step(self, op: Operation, *, probe: bool = False, late: bool = False) -> None:
        """A `late` step is the one at which a judge that disturbs the cache may look."""
        self._steps.append(Step(op, Status.FAILED, probe=probe))
        self._watch(self._steps[-1])
        status, note = self._send(op)
        for answer in [a for id, a in self._answers.items() if not a.n_open and id not in self._ended]:
            self._ended[answer.query.id] = len(self._steps) - 1
            if failure := breach(answer, self._answers.values(), self.features):
                raise Failed(**vars(failure))
            if not self._judge.disturbs:
                self._check_logprobs(answer)
        for answer in self._answers.values() if late else ():
            _guarded(self._check_logprobs, answer)
        self._steps[-1] = Step(op, status, note, probe)
        self._watch(self._steps[-1])

    def _send(self, op: Operation) -> tuple[Status, str]:
        if objection := self._objection(op):
            return Status.NOT_SENT, objection
        self._tally += Tally(n_ops=1)
        try:
            _guarded(getattr(self._client.server if isinstance(op, Action) else self._client, op.name), **op.to_json())
        except Declined as refusal:
            return Status.REFUSED, str(refusal)
        finally:
            if isinstance(op, Request) and op.id in self._client.answers:
                self._answers[op.id] = self._client.answers[op.id]
        self._made.add(op.makes())
        self._most_open = max(self._most_open, sum(answer.n_open for answer in self._answers.values()))
        return Status.ACCEPTED, ""

    def _objection(self, op: Operation) -> str | None:
        features = self.features
        if isinstance(op, Action) and op.name not in features.actions:
            return f"the server has no {op.name}"
        if isinstance(op, Request):
            if max(op.prompt, default=0) >= self._model.n_vocab:
                raise CaseError(f"request {op.id} has token {max(op.prompt)}; the last is {self._model.n_vocab - 1}")
            if lacking := [name for name in op.extras() if name not in features.fields]:
                return f"the server takes no {lacking[0]}"
            if any(length > features.image_size for _, length, _ in op.images):
                return f"the server takes images of at most {features.image_size} tokens"
        if max([getattr(op, "n", 1) - 1, *op.ids()]) >= features.n_slots:
            return f"the server has only {features.n_slots} slots"
        return op.mistake(self._made) and "a step that it needs was not sent"

    def _check_logprobs(self, answer: Answer) -> None:
        for index in range(answer.query.n):
            for mark in self._judge.marks(answer, index):
                self._tally += Tally(0, 1, 0, mark.error, mark.tolerance) if mark else Tally(n_near_ties=1)
                if mark and mark.error > mark.tolerance:
                    raise self._wrong(answer, index, mark)
        length, batch = len(answer.text()), len(answer.query.prompt) - (answer.reused or 0)
        far = Extremes(length - 1, length, batch, self._most_open, answer.query.slot or 0, 0, len(self._steps))
        self._tally += Tally(extremes=far)

    def _wrong(self, answer: Answer, index: int, mark: Mark) -> Failed:
        query, cause, explanation, leaks = answer.query, None, "", False
        text = answer.text(index)[: len(query.prompt) + mark.i]
        if self._explain and self.features.visible(text) != text:
            cause, explanation = Cause.UNEXPLAINED, f"The context of request {query.id} had been shifted."
        elif self._explain and self._exact:
            within = min(mark.tolerance, mark.error / 4)
            with aside(self._watch):
                cause, explanation, leaks = explain_token(
                    self._exact, self._answers.values(), answer, index, mark.i, within
                )
        which = f"token {mark.i + 1} of " + f"completion {index + 1} of " * (query.n > 1) + f"request {query.id}"
        reuse = "" if answer.reused is None else f", which reused {answer.reused} of {len(query.prompt)} tokens,"
        message = f"the logprobs of {which}{reuse} are off by {mark.error:.2g} (tolerance {mark.tolerance:.2g})"
        place: dict[str, Any] = {
            "request": query.id,
            "pos": len(query.prompt) + mark.i,
            "allowed": mark.tolerance * mark.scale,
        }
        return Failed(Kind.WRONG_LOGITS, message, explanation=explanation, cause=cause, leaks=leaks, **place)


def _summary(answer: Answer, ended_at: int | None) -> Served:
    return Served(answer.query.id, len(answer.query.prompt), answer.reused, len(answer.completions[0]), ended_at)


def _guarded(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        with guarded(Declined, Stuck, Died, Breach):
            return call(*arguments, **keywords)
    except Breach as error:
        raise Failed(
            Kind.WRONG_BLOCKS, error.what, explanation=error.detail, request=error.request, leaks=error.leaks
        ) from None
    except Stuck as error:
        raise Failed(Kind.HANG, str(error)) from None
    except Died as error:
        raise Failed(Kind.CRASH, error.args[0], "\n".join(error.args[1].splitlines()[-12:])) from None
