"""Playing a server's case only to see what it reuses. No oracle is asked, so a real model's sizes cost little."""

import contextlib
from typing import NamedTuple

from kvcheck.cases.case import Case
from kvcheck.checks.check import Failed
from kvcheck.errors import Unsupported
from kvcheck.protocols.client import Client
from kvcheck.protocols.promises import ideal
from kvcheck.protocols.serving import ServingTarget
from kvcheck.protocols.serving_setup import options_of
from kvcheck.running.guard import Watcher, aside, guarded


class Turn(NamedTuple):
    """One request's tokens."""

    n_prompt: int
    n_reused: int
    n_ideal: int
    """What a perfect cache would have reused."""


class Played(NamedTuple):
    turns: tuple[Turn, ...] = ()
    trouble: str = ""
    """Why there are none."""

    @property
    def share(self) -> float:
        """Of the ideal."""
        n_ideal = sum(turn.n_ideal for turn in self.turns)
        return sum(min(turn.n_reused, turn.n_ideal) for turn in self.turns) / n_ideal if n_ideal else 1


def play(target: ServingTarget, case: Case, watch: Watcher) -> Played:
    """The case has only requests and waits."""
    try:
        with guarded(), contextlib.closing(target.start(case.build_model(), options_of(target, case))) as server:
            client = Client(server)
            for op in case.ops:
                with aside(watch, case):  # each step has a time-out of its own
                    getattr(client, op.name)(**op.to_json())
    except Failed as failed:
        return Played(trouble=failed.failure.message)
    except Unsupported as reason:
        return Played(trouble=str(reason))
    answers, turns = [*client.answers.values()], []
    if refusal := next((answer.refusal for answer in answers if answer.refusal), None):
        return Played(trouble=f"a request was refused: {refusal}")
    if all(answer.reused is None for answer in answers):
        return Played(trouble="the server does not say how many tokens it reuses")
    for i, answer in enumerate(answers):
        source = ideal(answer.query, answers[:i])
        turns.append(Turn(len(answer.query.prompt), answer.reused or 0, source.n_shared if source else 0))
    return Played(tuple(turns))
