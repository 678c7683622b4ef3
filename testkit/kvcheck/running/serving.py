"""Running one case against a server. Each request is judged as it ends."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvcheck.cases.case import Case, ServerOptions
from kvcheck.cases.control import UNSEEN
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Cause, Extremes, Failure, Outcome, Served, Status, Tally
from kvcheck.cases.requests import Action, Request, ServingOp, Wait
from kvcheck.checks.check import ComparedToken, Distance, Failed, Reply
from kvcheck.checks.logits import WRONG_LOGITS
from kvcheck.errors import CaseError, Unsupported, UsageError
from kvcheck.explain.answers import explain_token
from kvcheck.models.adapter import adapted
from kvcheck.oracle.choice import exact_model
from kvcheck.oracle.tolerance import TRAINED
from kvcheck.protocols.client import PATIENCE, READS, Answer, Client, Declined
from kvcheck.protocols.promises import Event, ideal, is_plain
from kvcheck.protocols.serving import Features, ServingTarget
from kvcheck.protocols.serving_setup import options_of
from kvcheck.running.guard import Watcher, aside, guarded, unwatched
from kvcheck.running.influence import influences
from kvcheck.running.judges import USUAL_SCALE, apart, judge_for
from kvcheck.running.logits import tally_of
from kvcheck.running.remembering import once
from kvcheck.running.second_answers import is_due, second_answers
from kvcheck.running.states import rare_states
from kvcheck.running.tampering import tampered
from kvcheck.running.trial import FIRST_TOKENS, Trial, WayIn, filler

REQUESTS, HITS = "requests", "hits"
_CALIBRATION_TOKENS = 8
_NOVEL_TOKENS = 40
_ASCII = 127


class ServingTrial(Trial):
    """The case's operations, and then a request of the server's full size."""

    def __init__(self, target: ServingTarget, case: Case, *, explain: bool, watch: Watcher) -> None:
        super().__init__(target, case, explain=explain, watch=watch)
        if stray := [op.name for op in case.ops if not isinstance(op, ServingOp)]:
            raise UsageError(
                f"{target.name} is a server, and {stray[0]} is a call of a library; choose another --target"
            )
        self._model, self._exact = case.build_model(), exact_model(case)
        self._made: set[str | None] = set()
        self._answers: dict[str, Answer] = {}
        """The case's own: a judge may send more."""
        self._events: list[Event] = []
        """The case's own requests and actions, unless it is a control."""
        self._ended: dict[str, int] = {}
        """The step at which each did."""
        self._most_open = 0
        self.worst_error = 0.0
        self._judged: set[str] = set()
        """The requests whose first token was."""
        self._stirred = time.monotonic()

    def run(self, *, probe: bool = True) -> Outcome:
        failure, counts = None, Counter[str]()
        try:
            if not any(isinstance(op, Request) for op in self.case.ops):
                raise Unsupported("the case has no request")
            options = options_of(self.target, self.case)
            self._features: Features = self.target.features(self._model, options)
            with guarded():
                server = self.target.start(self._model, options)
            with contextlib.closing(server):
                self._serve(Client(tampered(server, self.case), self._stir), probe=probe)
                counts.update(server.counts())
            self._look_again()
            for check in self.checks:
                check.on_counts(self._features, counts)
        except Failed as failed:
            failure = failed.failure
        except Unsupported as reason:
            return Outcome(unsupported=str(reason))
        served = tuple(map(self._summary, self._answers.values()))
        judged = [each for each in served if each.id in self._judged or self._features.as_worker]
        counts.update({REQUESTS: len(served), HITS: sum(bool(each.reused) for each in judged)})
        rare = rare_states(self._answers.values(), self._features, self._model.memory_spec)
        reached = frozenset((*+counts, *rare)) - {READS}
        return Outcome(
            tuple(self.steps), failure, self.tally, reached, counts=counts, served=served, checks=self.occasions
        )

    @property
    def shares_arithmetic(self) -> bool:
        return self._features.shares_arithmetic

    @property
    def pins(self) -> Mapping[str, Any]:
        return self._features.hparams

    def plain_case(self) -> Case:
        return self.case.aside((), ServerOptions())

    def reading(self, text: tuple[int, ...]) -> Request:
        return Request("a", text, cache="cache" not in self._features.fields)

    def ways_in(self, plain: Case) -> Iterator[WayIn]:
        """With its cache and, if it can, without. That is no evidence: most servers compute through it even so."""
        request = self.reading(self._filler(_CALIBRATION_TOKENS))
        for each in dict.fromkeys((request, replace(request, cache=True))):
            yield WayIn(self.target, replace(plain, ops=(each,)))

    def _stir(self) -> None:
        """A step that waits for many answers has not hung while they come."""
        if time.monotonic() > self._stirred + PATIENCE.get() / 50:
            with aside(self.watch):
                self._stirred = time.monotonic()

    def noise(self) -> float:
        """The worst error of a few requests that reuse nothing. One past the ceiling loosens nothing."""

        def measure() -> float:
            case = self._noise_case()
            trial = _UpToTheCeiling(self.target, case, explain=False, watch=unwatched)
            with aside(self.watch, case):
                trial.run(probe=False)
            return trial.worst_error

        features = self._features
        return once(self.target, self._model, (features.arithmetic, features.cache_type, bool(self._exact)), measure)

    def _noise_case(self) -> Case:
        requests = [replace(self.reading((token % self._model.n_vocab,)), id=str(token)) for token in FIRST_TOKENS]
        if self._features.arithmetic.rounding != "f32":  # it may be only the cache that rounds, or only a batch
            requests = [replace(each, max_tokens=2) for each in requests]
            requests.append(replace(self.reading(self._filler(min(24, self._features.capacity // 2))), max_tokens=8))
        rounding = {name: value for name, value in self.case.context.changed().items() if self._rounds_by(name)}
        return self.case.aside([op for request in requests for op in (request, Wait())], ServerOptions(**rounding))

    def _rounds_by(self, option: str) -> bool:
        defaults = options_of(self.target, self.plain_case())
        other = self.target.features(self._model, {**options_of(self.target, self.case), option: defaults[option]})
        return (other.arithmetic, other.cache_type) != (self._features.arithmetic, self._features.cache_type)

    def _serve(self, client: Client, *, probe: bool) -> None:
        self._client, self._judge = client, judge_for(self.case, self._features, client, self.noise)
        for op in self.case.ops:
            self._step(op)
        if len(self._ended) < len(self._answers):
            self._step(Wait(), probe=True)
        if self._judge and self._judge.disturbs:
            self.begin(Wait(), probe=True)
            sent = self._send(Wait())
            with guarded():
                for answer in self._answers.values():
                    self._compare(answer)
            self.end(*sent)
        if probe:
            self._probe()

    def _look_again(self) -> None:
        if not is_due(self.case, self._features):
            return
        own = {op.id for op in self.case.ops if isinstance(op, Request) and not op.novel}
        hits = {id: each for id, each in self._answers.items() if id in own and each.reused and each.completions[0]}
        for answer, distance in second_answers(self.case, hits, self._answers_to):
            for check in self.checks:
                check.on_second_answer(answer, ComparedToken(0, distance.eased(self.case.leniency), USUAL_SCALE))

    def _answers_to(self, case: Case) -> Mapping[str, Answer]:
        """There are none if it fails, as that proves nothing about this case."""
        trial = _Unjudged(self.target, case, explain=False, watch=unwatched)
        with aside(self.watch, case):
            return {} if trial.run(probe=False).failure else trial._answers

    def _probe(self) -> None:
        features = self._features
        self._ask(Request("full", self._filler(max(features.capacity - 1, 1))))
        if not features.fresh:  # only of a text that nobody has sent can we say that it is no hit
            self._ask(Request("new", (1,), novel=min(_NOVEL_TOKENS, features.capacity - 2)))
        if self._judge and self._judge.disturbs:
            allowed = TRAINED[max(features.cache_type, features.arithmetic.rounding, key=TRAINED.__getitem__)]
            for measured in influences(self._model, self._distance, allowed, features.capacity):
                for check in self.checks:
                    check.on_influence(measured)

    def _ask(self, request: Request) -> Answer:
        """As a probe, under a name that is free."""
        names = (request.id + "+" * n for n in itertools.count())
        id = next(name for name in names if name not in self._answers)
        self._step(replace(request, id=id), probe=True)
        self._step(Wait(), probe=True)
        return self._answers[id]

    def _distance(self, one: tuple[int, ...], other: tuple[int, ...]) -> float:
        answers = [self._ask(replace(self.reading(text), id="edge")) for text in (one, other)]
        distance = apart(answers[0].completions[0], answers[1].completions[0])
        if distance is None:
            raise Unsupported("the server gave no logprobs by which to probe its window")
        return distance

    def _filler(self, length: int) -> tuple[int, ...]:
        return filler(length, min(self._model.n_vocab, _ASCII))

    def _step(self, op: Operation, *, probe: bool = False) -> None:
        self.begin(op, probe=probe)
        sent = self._send(op)
        for answer in [each for id, each in self._answers.items() if not each.n_open and id not in self._ended]:
            self._ended[answer.query.id] = len(self.steps) - 1
            events = self._events if answer in self._events else ()
            reply = Reply(answer=answer, answers=self._answers.values(), features=self._features, events=events)
            for check in self.checks:
                check.on_reply(reply)
            if not (self._judge and self._judge.disturbs):
                self._compare(answer)
        self.end(*sent)

    def _send(self, op: Operation) -> tuple[Status, str]:
        if objection := self._objection(op):
            return Status.NOT_SENT, objection
        self.tally += Tally(n_ops=1)
        call = getattr(self._client.server if isinstance(op, Action) else self._client, op.name)
        try:
            with guarded(Declined):
                call(**op.to_json())
        except Declined as refusal:
            return Status.REFUSED, str(refusal)
        finally:
            if isinstance(op, Request) and op.id in self._client.answers:
                self._answers[op.id] = self._client.answers[op.id]
        self._note(op)
        self._made.add(op.makes())
        self._most_open = max(self._most_open, sum(answer.n_open for answer in self._answers.values()))
        return Status.ACCEPTED, ""

    def _note(self, op: Operation) -> None:
        if isinstance(op, Action):
            for answer in self._answers.values():
                answer.outlasted |= bool(answer.n_open)
        if isinstance(op, Action | Request) and not self.steps[-1].probe and not self.case.control:
            self._events.append(op if isinstance(op, Action) else self._answers[op.id])

    def _summary(self, answer: Answer) -> Served:
        query = answer.query
        served = Served(
            query.id, len(query.prompt), answer.reused, len(answer.completions[0]), self._ended.get(query.id)
        )
        if answer not in self._events:
            return served
        served = served._replace(is_plain=is_plain(answer) and answer.reused is not None)
        source = ideal(query, self._events[: self._events.index(answer)])
        return served._replace(n_ideal=source.n_shared, source=source.earlier.query.id) if source else served

    def _objection(self, op: Operation) -> str | None:
        if isinstance(op, Request) and max(op.prompt, default=0) >= self._model.n_vocab:
            raise CaseError(f"request {op.id} has token {max(op.prompt)}; the last is {self._model.n_vocab - 1}")
        return self._features.objection(op) or ("a step that it needs was not sent" if op.mistake(self._made) else None)

    def _compare(self, answer: Answer) -> None:
        if self.case.control and answer.query.id == UNSEEN:
            return
        if answer.query.novel:  # a failure on a random text could not be replayed
            return
        for index in range(answer.query.n):
            for token in self._compared(answer, index):
                self.tally += tally_of([distance := token.distance.eased(self.case.leniency)])
                if not distance.is_wrong:
                    self.worst_error = max(self.worst_error, distance.error)
                if token.i == 0 and not distance.obstacle:
                    self._judged.add(answer.query.id)
                try:
                    for check in self.checks:
                        check.on_token(answer, index, token._replace(distance=distance))
                except Failed as failed:
                    if self.explain and failed.failure.kind is WRONG_LOGITS:
                        failed.failure = self._explained(failed.failure, answer, index, token)
                    raise
        far = Extremes(
            position=len(answer.text()) - 1,
            length=len(answer.text()),
            batch=len(answer.query.prompt) - (answer.reused or 0),
            sequences=self._most_open,
            id=answer.query.slot or 0,
            steps=len(self.steps),
        )
        self.tally += Tally(extremes=far)

    def _compared(self, answer: Answer, index: int) -> Iterable[ComparedToken]:
        text, why = answer.text(index), self._features.approximate
        if why and (answer.reused != 0 or self._features.visible(text) != text):
            return [ComparedToken(i, Distance(obstacle=why)) for i in range(len(answer.completions[index]))]
        return self._judge.compare(answer, index) if self._judge else ()

    def _explained(self, failure: Failure, answer: Answer, index: int, token: ComparedToken) -> Failure:
        text = answer.text(index)[: failure.pos]
        if self._features.visible(text) != text:
            words = f"The context of request {answer.query.id} had been shifted."
            return replace(failure, cause=Cause.UNEXPLAINED, explanation=words)
        if self._exact is None or (self._judge and self._judge.disturbs):
            return failure
        model = adapted(self._exact, answer.query.adapter if self._features.applies_adapters else None)
        within = min(token.distance.tolerance, token.distance.error / 4)
        with aside(self.watch):
            cause, words, leaks = explain_token(model, self._answers.values(), answer, index, token.i, within)
        return replace(failure, cause=cause, explanation=words, leaks=leaks)


class _UpToTheCeiling(ServingTrial):
    def noise(self) -> float:
        return math.inf


class _Unjudged(ServingTrial):
    def _compare(self, answer: Answer) -> None:
        pass

    def _look_again(self) -> None:
        pass
