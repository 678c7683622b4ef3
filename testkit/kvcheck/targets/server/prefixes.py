"""The prefix cache. An entry is a sequence that shares its cells with those it was copied from and to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvcheck.ext import common_length
from kvengine import Context, HistoryLost, MemoryFull


@dataclass(eq=False)
class Prefix:
    tokens: list[int]
    salt: str | None
    place: int | bytes
    """Its sequence, or its snapshot once it has been offloaded."""


class PrefixCache:
    """It also hands out the context's sequences."""

    def __init__(self, context: Context, block_size: int, n_resident: int, n_offloaded: int) -> None:
        self.counts: Counter[str] = Counter()
        self._context = context
        self._memory = context.memory
        self._block_size = block_size
        self._n_resident = n_resident
        self._n_offloaded = n_offloaded
        self._free = list(range(context.options.n_seq_max))
        self._resident: list[Prefix] = []  # the least recently used first
        self._leaving: list[Prefix] = []  # evicted, and waiting for their transfer
        self._offloaded: list[Prefix] = []

    def take(self) -> int:
        if not self._free:
            self.transfer()
        return self._free.pop()

    def release(self, seq: int) -> None:
        self._memory.seq_rm(seq)
        self._free.append(seq)

    def store(self, seq: int, tokens: Sequence[int], salt: str | None) -> None:
        """`seq` holds exactly these tokens. Where a window or a state cannot go back, this is a checkpoint."""
        copy = self.take()
        self._memory.seq_cp(seq, copy)
        self._resident.append(Prefix(list(tokens), salt, copy))
        if len(self._resident) > self._n_resident:
            self._leaving.append(self._resident.pop(0))

    def fetch(self, seq: int, tokens: list[int], salt: str | None) -> int:
        """Fill the empty `seq` with as long a prefix as there is, and return its length."""
        entries = [entry for entry in (*self._resident, *self._leaving, *self._offloaded) if entry.salt == salt]
        wanted = tokens[:-1]  # the last token must be computed, for its logits
        for length, entry in sorted(((self._match(e, wanted), e) for e in entries), key=lambda hit: -hit[0]):
            if length and self._copy(entry, seq, length):
                if entry in self._resident:
                    self._resident.remove(entry)
                    self._resident.append(entry)
                return length
        return 0

    def evict(self) -> bool:
        """Free an entry's cells, if there is an entry."""
        if self._resident and not self._leaving:
            self._leaving.append(self._resident.pop(0))
        evicting = bool(self._leaving)
        self.transfer()
        return evicting

    def transfer(self) -> None:
        """Offload the entries that were evicted."""
        while self._leaving:
            entry = self._leaving.pop(0)
            seq = int(entry.place)
            entry.place = self._context.save_state(seq)
            self.release(seq)
            self._offloaded.append(entry)
            self.counts["evictions"] += 1
        del self._offloaded[: max(len(self._offloaded) - self._n_offloaded, 0)]

    def clear(self) -> None:
        while self.evict():
            pass
        self._offloaded.clear()

    def _match(self, entry: Prefix, tokens: list[int]) -> int:
        """Whole blocks, or else the whole entry."""
        common = common_length(entry.tokens, tokens)
        return common if common == len(entry.tokens) else common - common % self._block_size

    def _copy(self, entry: Prefix, seq: int, length: int) -> bool:
        """Other entries give way, if there is no room for it."""
        try:
            if isinstance(entry.place, bytes):
                self._context.load_state(entry.place, seq)
            else:
                self._memory.seq_cp(entry.place, seq)
            self._memory.seq_rm(seq, length)
        except (HistoryLost, MemoryFull) as refusal:
            self._memory.seq_rm(seq)
            return isinstance(refusal, MemoryFull) and self.evict() and self._copy(entry, seq, length)
        self.counts["restores"] += isinstance(entry.place, bytes)
        return True
