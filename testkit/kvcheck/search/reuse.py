"""How much a server reuses of each kind of conversation, and which of its options make that more."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvcheck.cases.case import Case
from kvcheck.generate.conversations import CONVERSATIONS, Sizes, with_room
from kvcheck.generate.serving_forms import Conversation
from kvcheck.protocols.serving import ServingTarget
from kvcheck.protocols.serving_setup import options_of, with_settings
from kvcheck.running.playing import Played
from kvcheck.search.cures import lever_in_words, levers
from kvcheck.workers.messages import Play
from kvcheck.workers.pool import Pool

_NEAR_ENOUGH = 0.95
"""Of the ideal. Options are tried on the conversations that reuse less."""
_WORTH_NAMING = 0.05
_SYSTEM_PROMPT = 1000
"""Tokens. It outgrows the usual micro-batch, which sets how large a window's cache is."""


@dataclass
class Measurement:
    """It is filled in as it goes, so the end of its time loses nothing."""

    subject: str
    case: Case
    """With no operations."""
    sizes: Sizes
    played: dict[str, Played] = field(default_factory=dict)
    """By the conversations' names."""
    with_levers: dict[str, dict[str, Played]] = field(default_factory=dict)
    """The same for each option that was tried."""
    n_levers: int = 0

    @property
    def weak(self) -> list[str]:
        return [name for name, played in self.played.items() if played.turns and played.share < _NEAR_ENOUGH]

    def changes(self, lever: str) -> dict[str, float]:
        """The new shares of the conversations for which an option makes a difference."""
        shares = {name: each.share for name, each in self.with_levers[lever].items() if each.turns}
        return {name: share for name, share in shares.items() if abs(share - self.played[name].share) >= _WORTH_NAMING}

    def helpful(self) -> list[str]:
        """The options that help at least one conversation, the best first."""
        gains = {
            lever: [share - self.played[name].share for name, share in self.changes(lever).items()]
            for lever in self.with_levers
        }
        return sorted((lever for lever in gains if max(gains[lever], default=0) > 0), key=lambda e: -sum(gains[e]))


def planned(pool: Pool, blank: Case, fixed: Mapping[str, Any]) -> Measurement:
    """The conversations outgrow the model's window, as far as the server's context allows."""
    target, model = _server_of(pool), blank.build_model()
    window = max((each.size for each in model.memory_spec.windows), default=0)
    sizes = Sizes(system=max(_SYSTEM_PROMPT, window + window // 8), question=40, answer=4)
    case = with_room(target, blank, 3 * sizes.longest, fixed)
    capacity = target.features(model, options_of(target, case)).capacity
    return Measurement(f"{target.name} {pool.version}", case, sizes.within(capacity))


def measure(pool: Pool, measurement: Measurement) -> None:
    target, case = _server_of(pool), measurement.case
    options = [*levers(target, case)]
    measurement.n_levers = len(options)
    measurement.played.update(_play(pool, case, measurement.sizes, [*CONVERSATIONS]))
    for lever in options if measurement.weak else ():
        played = dict(_play(pool, with_settings(target, case, lever), measurement.sizes, measurement.weak))
        measurement.with_levers[lever_in_words(lever)] = played


def _play(pool: Pool, case: Case, sizes: Sizes, names: Sequence[str]) -> Iterator[tuple[str, Played]]:
    target, model = _server_of(pool), case.build_model()
    features, jobs = target.features(model, options_of(target, case)), []
    for name in names:
        # A server that keeps running must not have seen these texts.
        talk = Conversation(features, model.n_vocab, 0 if features.fresh else secrets.randbelow(2**20))
        CONVERSATIONS[name](talk, sizes)
        jobs.append(Play(replace(case, ops=tuple(talk.ops))))
    for name, (played, death) in zip(names, pool.run_all(jobs), strict=True):
        yield name, played if isinstance(played, Played) else Played(trouble=death.unsupported or "the server failed")


def _server_of(pool: Pool) -> ServingTarget:
    assert isinstance(pool.target, ServingTarget)
    return pool.target
