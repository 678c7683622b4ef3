"""The stand-in for the cache's tensors: blocks whose slots hold fingerprints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcheck.ext import UNWRITTEN, Breach, Completion, Slot, Slots

NULL_BLOCK = 0
ZEROS, SCRATCH = "zeros", "a draft that was not accepted"


class Layer(NamedTuple):
    kind: str
    """full, window, chunked, state or draft."""
    size: int = 0
    """That of its window."""

    def first_seen(self, position: int) -> int:
        if self.kind == "window":
            return max(position - self.size + 1, 0)
        return position - position % self.size if self.kind == "chunked" else 0


@dataclass(frozen=True, eq=False)
class Lane:
    """The layers of one kind in one group. They all hold the same fingerprints."""

    group: int
    layer: Layer
    block_size: int


@dataclass
class Block:
    """All groups' tensors lie over the same bytes [kv_cache_interface.py: KVCacheTensor]."""

    blank: str = UNWRITTEN
    """What a slot holds that is in no lane."""
    lanes: dict[Lane, list[Slot]] = field(default_factory=dict)

    def copy(self) -> "Block":
        return Block(self.blank, {lane: slots.copy() for lane, slots in self.lanes.items()})

    def slots(self, lane: Lane, length: int) -> list[Slot]:
        return self.lanes.get(lane) or ["another group's bytes" if self.lanes else self.blank] * length


@dataclass
class RunnerRow:
    """What the runner keeps of a request [worker/gpu/states.py], and its share of the step."""

    text: Completion
    tables: list[list[int]]
    n_prefill: int
    n_known: int
    """How many of its tokens the runner has."""
    start: int
    """How many it has computed. The runner counts for itself, as the scheduler's count may include rejected drafts."""
    n_tokens: int = 0
    n_drafts: int = 0
    n_sampled: int = 0
    stop: int = 0
    n_kept: int = 0
    """How many tokens are computed once the step has dropped its rejected drafts."""
    n_proposed: int = 0
    column: int = 0
    """Where in the table its recurrent state is."""
    n_accepted: int = 1

    def computed(self) -> list[Slot]:
        """For each of the step's tokens."""
        return self.text.fingerprints[self.start : self.n_kept] + [SCRATCH] * (self.stop - self.n_kept)

    def block(self, lane: Lane, column: int) -> int:
        if column >= len(table := self.tables[lane.group]):
            detail = f"Request {self.text.query.id} needs column {column} of {table}."
            raise Breach(f"a {lane.layer.kind} layer needs a block beyond its table", detail, self.text.query.id)
        return table[column]


class Memory:
    def __init__(self, slots: Slots) -> None:
        self.blocks: defaultdict[int, Block] = defaultdict(Block)
        self.step = 0
        self.written_at: dict[int, int] = {}
        """The last step that wrote each block."""
        self.slots = slots

    def zero(self, id: int) -> None:
        self.blocks[id], self.written_at[id] = Block(ZEROS), self.step

    def copy(self, src: int, dst: int) -> None:
        self.blocks[dst], self.written_at[dst] = self.blocks[src].copy(), self.step

    def spoil(self, name: str) -> None:
        """Nothing that it holds may be read again."""
        self.blocks.update({id: Block(name) for id in self.blocks})

    def held(self, id: int, lane: Lane, length: int) -> list[Slot]:
        """The lane's slots in a block, of which it has so many."""
        return self.blocks[id].slots(lane, length)

    def fill(self, row: RunnerRow, lane: Lane, id: int, length: int, start: int, values: Sequence[Slot]) -> None:
        """Write some of those."""
        block, self.written_at[id] = self.blocks[id], self.step
        if lane not in block.lanes:
            old = next(iter(block.lanes), lane)
            if old.group != lane.group:
                # A state's bytes may be NaN as keys, which masking does not remove [core/sched/output.py].
                if old.layer.kind == "state" != lane.layer.kind:
                    raise Breach("a block that held a state was not zeroed", f"It is block {id}.", row.text.query.id)
                block = self.blocks[id] = Block("another group's bytes")
            block.lanes[lane] = [block.blank] * length
        block.lanes[lane][start : start + len(values)] = values

    def write(self, row: RunnerRow, lane: Lane, start: int, values: Sequence[Slot]) -> None:
        """[worker/gpu/block_table.py: _compute_slot_mappings_kernel]"""
        size, stop = lane.block_size, start + len(values)
        for edge in range(start - start % size, stop if values else 0, size):
            if (id := row.block(lane, edge // size)) == NULL_BLOCK:
                detail = f"Request {row.text.query.id} writes position {max(start, edge)} there."
                raise Breach(f"a {lane.layer.kind} layer writes to the null block", detail, row.text.query.id)
            low, high = max(start, edge), min(stop, edge + size)
            self.fill(row, lane, id, size, low - edge, values[low - start : high - start])

    def attend(self, row: RunnerRow, lane: Lane, stop: int, ahead: int = 0) -> None:
        """Read all that the step's tokens can see."""
        first, size, table = lane.layer.first_seen(row.start), lane.block_size, row.tables[lane.group]
        found: list[Slot] = []
        for id in table[first // size : (stop - 1) // size + 1]:
            found += self.read(id, lane, size)
        found = found[first % size : first % size + stop - first]
        reader = f"a {lane.layer.kind} layer"
        self.slots.compare(
            found, row.text, first, where=lambda at: f"block {table[at // size]}", reader=reader, ahead=ahead
        )

    def read(self, id: int, lane: Lane, length: int) -> list[Slot]:
        return ["the null block"] * length if id == NULL_BLOCK else self.held(id, lane, length)
