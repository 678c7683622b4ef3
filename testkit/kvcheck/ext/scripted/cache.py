"""What a session knows about one cache object of the library: whose rows it has, and what they were fed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Row:
    seq: int | None
    """None once its sequence is gone, where a cache cannot lose a row."""
    tokens: tuple[int, ...] = ()
    padding: frozenset[int] = frozenset()
    """The columns that a mask hides."""


@dataclass(eq=False)
class Cache:
    name: str
    """Its variable in the program."""
    rows: list[Row]
    batched: bool = False
    """Where the library has other classes for a batch, whether it is of those."""
    width: int = 0
    """The columns that it was fed and still has, padding included."""
    n_recent: int = 0
    """Those of them fed since it was last rewound."""

    @property
    def seqs(self) -> list[int]:
        return [row.seq for row in self.rows if row.seq is not None]

    def index(self, seq: int) -> int:
        return [row.seq for row in self.rows].index(seq)

    def rename(self, old: int, new: int) -> None:
        self.rows = [replace(row, seq=new) if row.seq == old else row for row in self.rows]
