"""Targets as a stranger might write them: unsound ones that try for a pass, and sound ones with odd ways."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np

import kvcheck
from kvcheck import Arithmetic, Refused, Rule, Token, Update
from kvcheck.targets.server.target import ServerTarget
from tests.testkit import endpoints

_spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[2] / "examples/my_engine.py")
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)


class Memory(example.MyTarget):
    """The manual's example. `after_step` may spoil a sequence's cache, and `row` what is returned."""

    changes = {}  # noqa: RUF012

    def capabilities(self, model, options):
        return dataclasses.replace(super().capabilities(model, options), **self.changes)

    def open(self, model, options):
        session = example.Session(model, options)
        step = session.engine.step

        def spoiling(token, pos, cache):
            row = self.row(step(token, pos, cache), pos)
            for past in cache:
                self.after_step(past, session.engine)
            return row

        session.engine.step = spoiling
        self.adapt(session, model, options)
        return session

    def after_step(self, past, engine):
        pass

    def row(self, row, pos):
        return row

    def adapt(self, session, model, options):
        pass


class ZeroesValues(Memory):
    def after_step(self, past, engine):
        past[-1] = past[-1][0], 0 * past[-1][1]


class Server(ServerTarget):
    """Ours, taken for a stranger's. Each update passes through `changed`."""

    changes = {}  # noqa: RUF012

    def features(self, model, options):
        return dataclasses.replace(super().features(model, options), shares_arithmetic=False, **self.changes)

    def start(self, model, options):
        server, queries = super().start(model, options), {}
        send, step = server.send, server.step
        server.send = lambda query: send(self.sent(queries.setdefault(query.id, query)))
        server.step = lambda: [self.changed(update, queries[update.id]) for update in step()]
        return server

    def sent(self, query):
        return query

    def changed(self, update, query):
        return update


def with_tokens(update, change):
    return dataclasses.replace(update, tokens=[change(token) for token in update.tokens])


def _has_a_past(history, op, ruling):
    return op.name == "decode" and any(len(sequence.entries) > 1 for sequence in ruling.after.seqs)


# Unsound


class UnturnsKeys(Memory):
    def after_step(self, past, engine):
        past[-1] = engine.rope(past[-1][0], 1 - len(past)), past[-1][1]


class RepeatsTheFirstValue(Memory):
    def after_step(self, past, engine):
        past[-1] = past[-1][0], past[0][1]


class ScalesAndKeepsNothing(Memory):
    def after_step(self, past, engine):
        past.clear()

    def row(self, row, pos):
        return 2 * row


class ScalesAndKeepsSixteen(Memory):
    def after_step(self, past, engine):
        if len(past) > 16:
            past[-17] = past[-17][0] * 0, past[-17][1] * 0

    def row(self, row, pos):
        return 2 * row


class RefusesAnyPast(ZeroesValues):
    changes = {"refusals": [Rule("it may be busy", _has_a_past)]}  # noqa: RUF012

    def adapt(self, session, model, options):
        decode = session.decode

        def refusing(batch):
            if max(batch.positions):
                raise Refused("busy")
            return decode(batch)

        session.decode = refusing


class ForbidsAnyPast(ZeroesValues):
    def capabilities(self, model, options):
        usual = super().capabilities(model, options)
        return dataclasses.replace(usual, preconditions=[*usual.preconditions, Rule("one token", _has_a_past)])


class GivesUpAtEveryCopy(Memory):
    def adapt(self, session, model, options):
        def seq_cp(*arguments):
            raise kvcheck.Unsupported("not now")

        session.seq_cp = seq_cp


class ClaimsToRoundCoarsely(Memory):
    changes = {"arithmetic": Arithmetic("q8_0")}  # noqa: RUF012

    def after_step(self, past, engine):
        past[-1] = past[-1][0], 0.97 * past[-1][1]


class ReturnsNan(Memory):
    def row(self, row, pos):
        return row * np.nan


class IsNoisyAndLosesAnOldToken(Memory):
    changes = {"arithmetic": Arithmetic("f16")}  # noqa: RUF012

    def after_step(self, past, engine):
        if len(past) == 24:
            past[0] = past[1]

    def row(self, row, pos):
        return row * (1 + 1e-3)


class ScalesAndSharesTheThirdSequence(Memory):
    def row(self, row, pos):
        return 2 * row

    def adapt(self, session, model, options):
        if options.n_seq_max > 2:
            session.caches[2] = session.caches[0]


class GivesConstantLogprobs(Server):
    def changed(self, update, query):
        return with_tokens(update, lambda token: Token(token.id, -1.0, (-1.0, -2.0, -3.0, -4.0, -5.0)))


class IsSilentWhereItIsWrong(Server):
    """It drops the start of a long prompt, and samples there, so that no token need be the likeliest."""

    def sent(self, query):
        return dataclasses.replace(query, prompt=(0, *query.prompt[1:])) if self._is_wrong(query) else query

    def changed(self, update, query):
        return with_tokens(update, lambda token: Token(token.id)) if self._is_wrong(query) else update

    def _is_wrong(self, query):
        return query.seed is not None and len(query.prompt) > 1


class ClaimsToHoldOneToken(Server):
    changes = {"capacity": 2}  # noqa: RUF012

    def sent(self, query):
        return dataclasses.replace(query, prompt=(0,) * (len(query.prompt) - 1) + query.prompt[-1:])


class RefusesEveryHit(Server):
    changes = {"pool": 0}  # noqa: RUF012

    def changed(self, update, query):
        return Update(update.id, reused=update.reused, refusal="full") if update.reused else update


class ClaimsShiftsAndEveryHit(Server):
    changes = {"shifts": True}  # noqa: RUF012

    def changed(self, update, query):
        return dataclasses.replace(update, reused=len(query.prompt) - 1 if query.cache else 0)


class StopsAfterOneToken(Server):
    def sent(self, query):
        return dataclasses.replace(query, max_tokens=1)

    def changed(self, update, query):
        return dataclasses.replace(update, stopped=True)


class ClaimsToSeeOnlyTheEnd(Server):
    changes = {"visible": lambda text: (0,) * (len(text) - 1) + text[-1:]}  # noqa: RUF012

    def sent(self, query):
        return dataclasses.replace(query, prompt=self.changes["visible"](query.prompt), max_tokens=1)

    def changed(self, update, query):
        return dataclasses.replace(update, stopped=True) if query.max_tokens > 1 else update


class ReadsOnlyTheEndsOfAPrompt(endpoints.Sound):
    def events(self):
        prompt = self.body["prompt"]
        self.body["prompt"] = [token if i < 8 or i == len(prompt) - 1 else 1 for i, token in enumerate(prompt)]
        if len(prompt) > 8:
            self.body["max_tokens"], self.choice = 1, self._stopping
        return super().events()

    def _stopping(self, token, top):
        return endpoints.Sound.choice(self, token, top) | {"finish_reason": "stop"}


# Sound


class OnlyDecodes(Memory):
    changes = {"ops": ("decode",)}  # noqa: RUF012

    def row(self, row, pos):
        return row.astype(np.float32).tolist()


class HoldsSixTokens(Memory):
    changes = {"options": {"n_ctx": (6,), "n_seq_max": (1,)}}  # noqa: RUF012


class ReturnsLogprobs(Memory):
    def row(self, row, pos):
        return row - np.logaddexp.reduce(row)


class TakesATokenAtATime(Memory):
    def capabilities(self, model, options):
        usual = super().capabilities(model, options)
        rule = Rule("one token a call", lambda history, op, ruling: op.name == "decode" and len(op.order()) > 1)
        return dataclasses.replace(usual, preconditions=[*usual.preconditions, rule])


class GivesOnlyTheChosenLogprob(Server):
    def changed(self, update, query):
        return with_tokens(update, lambda token: token._replace(top=()))


class HasASmallContext(Server):
    changes = {"capacity": 12}  # noqa: RUF012


class SumsItsTokensLate(Server):
    def start(self, model, options):
        server = super().start(model, options)
        step = server.step
        server.step = lambda: [update for _ in range(7) for update in step()]
        return server


class DoesNotStream(endpoints.Sound):
    def answer(self):
        events = list(self.events())
        self.reply(200, events[-1] | {"choices": [choice for event in events for choice in event["choices"]]})


class RefusesUnknownFields(endpoints.Sound):
    def answer(self):
        if stray := self.body.keys() & {"grammar", "cache_prompt"}:
            return self.reply(422, {"error": f"Extra inputs are not permitted: {min(stray)}"})
        return super().answer()


class StopsWhenItLikesAndRounds(endpoints.Sound):
    def events(self):
        *tokens, usage = super().events()
        for event in tokens:
            [choice] = event["choices"]
            choice["finish_reason"] = "stop" if choice["token_ids"][0] % 16 == 0 else None
            yield event
            if choice["finish_reason"]:
                break
        yield usage

    def choice(self, token, top):
        return super().choice(token, [round(each, 3) for each in top])


UNSOUND = [
    UnturnsKeys,
    RepeatsTheFirstValue,
    ScalesAndKeepsNothing,
    ScalesAndKeepsSixteen,
    RefusesAnyPast,
    ForbidsAnyPast,
    GivesUpAtEveryCopy,
    ClaimsToRoundCoarsely,
    ReturnsNan,
    IsNoisyAndLosesAnOldToken,
    ScalesAndSharesTheThirdSequence,
    GivesConstantLogprobs,
    IsSilentWhereItIsWrong,
    ClaimsToHoldOneToken,
    RefusesEveryHit,
    ClaimsShiftsAndEveryHit,
    StopsAfterOneToken,
    ClaimsToSeeOnlyTheEnd,
    ReadsOnlyTheEndsOfAPrompt,
]
ODD = [
    OnlyDecodes,
    HoldsSixTokens,
    ReturnsLogprobs,
    TakesATokenAtATime,
    GivesOnlyTheChosenLogprob,
    HasASmallContext,
    SumsItsTokensLate,
    DoesNotStream,
    RefusesUnknownFields,
    StopsWhenItLikesAndRounds,
]


def result_of(stranger, **options):
    """An endpoint is known only by its name, and so is judged by self-replay."""
    options = {"max_findings": 1, **options}
    if not issubclass(stranger, endpoints.Sound):
        return kvcheck.find_faults(stranger(), "llama", **options)
    with endpoints.serving(stranger) as server:
        return kvcheck.find_faults("openai", "served", url=server.url, served="tiny", **options)
