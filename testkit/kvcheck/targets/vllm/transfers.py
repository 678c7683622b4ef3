"""Copies between the device's blocks and the host's, which end some steps after they start."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from kvcheck.targets.vllm.memory import Block, Memory

IN_TRANSIT, TORN = "a transfer that has not ended well", "a block that changed while it was transferred"
LATE = "a block that was reused before its store was flushed"
RACED = "a load that an earlier step overwrote"


@dataclass(frozen=True)
class Link:
    """How transfers behave."""

    delay: int = 0
    """The most steps that one takes."""
    in_order: bool = True
    """Whether those of one direction end in the order that they start, as on one stream."""
    fails_one_in: int = 0


@dataclass(eq=False)
class Transfer:
    id: int
    is_store: bool
    pairs: list[tuple[int, int]]
    """Each source block, and its destination."""
    before: list[Block]
    due: int
    fails: bool
    raced: Collection[int] = ()
    """The destinations that a step which it does not wait for may write after it."""


class Transfers:
    """A copy may read and write at any time until it ends, so it yields only what its source held throughout."""

    def __init__(self, memory: Memory, link: Link) -> None:
        self.host: defaultdict[int, Block] = defaultdict(Block)
        self._memory, self._link, self._dice = memory, link, random.Random(0)
        self._running: list[Transfer] = []
        self._ended: list[Transfer] = []

    def start(self, id: int, pairs: Iterable[tuple[int, int]], *, is_store: bool, may_fail: bool = False) -> Transfer:
        source, destination = self._ends(is_store)
        pairs, link = list(pairs), self._link
        due = self._memory.step + int(self._dice.random() * (link.delay + 1))
        fails = may_fail and 0 < self._dice.random() * link.fails_one_in < 1
        self._running.append(Transfer(id, is_store, pairs, [source[src].copy() for src, _ in pairs], due, fails))
        destination.update({dst: Block(IN_TRANSIT) for _, dst in pairs})
        return self._running[-1]

    @property
    def are_over(self) -> bool:
        return not self._running

    def wait(self, wanted: Callable[[Transfer], bool]) -> None:
        """Those that are ahead on the same stream end first."""
        for transfer in [each for each in self._running if wanted(each)]:
            ahead = [each for each in self._running if each.is_store == transfer.is_store and self._link.in_order]
            for each in ahead[: ahead.index(transfer) + 1] if ahead else [transfer]:
                self.end(each, flushed=True)

    def poll(self) -> list[Transfer]:
        """Those that have ended since the last poll."""
        held_up = set()
        for transfer in list(self._running):
            if transfer.due <= self._memory.step and transfer.is_store not in held_up:
                self.end(transfer)
            elif self._link.in_order:
                held_up.add(transfer.is_store)
        ended, self._ended = self._ended, []
        return ended

    def end(self, transfer: Transfer, *, flushed: bool = False) -> None:
        source, destination = self._ends(transfer.is_store)
        for (src, dst), before in zip(transfer.pairs, transfer.before, strict=True):
            spoilt = IN_TRANSIT if transfer.fails else RACED if dst in transfer.raced else None
            is_late = flushed and transfer.is_store and self._memory.written_at.get(src) == self._memory.step
            destination[dst] = Block(spoilt) if spoilt else _unchanged(before, source[src], LATE if is_late else TORN)
        self._running.remove(transfer)
        self._ended.append(transfer)

    def _ends(self, is_store: bool) -> tuple[dict[int, Block], dict[int, Block]]:
        return (self._memory.blocks, self.host) if is_store else (self.host, self._memory.blocks)


def _unchanged(before: Block, after: Block, otherwise: str) -> Block:
    if before == after:
        return before
    lanes = {
        lane: [old if old == new else otherwise for old, new in zip(slots, after.slots(lane, len(slots)), strict=True)]
        for lane, slots in before.lanes.items()
    }
    return Block(otherwise, lanes)
