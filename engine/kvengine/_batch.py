"""The input of a decode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import ArrayLike

from kvengine._errors import InvalidArgument


class Patch(NamedTuple):
    """A piece of an image, which stands in for a token. All of an image's patches have one position."""

    embedding: ArrayLike
    row: int
    column: int


@dataclass(frozen=True)
class Batch:
    """Parallel lists, one entry a token. Sequences may be interleaved."""

    tokens: Sequence[int]
    seqs: Sequence[int | tuple[int, ...]]
    """Each token's sequence, or several that have the same history."""
    positions: Sequence[int | None] | None = None
    """None continues the sequence. Only an empty sequence is free to start anywhere.

    If the model takes images, a position may skip ahead, and a patch may have the highest one so far.
    """
    logits: Sequence[bool] | None = None
    """Which tokens return a row of logits. None means all."""
    patches: Sequence[Patch | None] | None = None
    """Which tokens are patches. The id of such a token is a placeholder."""

    def only(self, rows: Sequence[int]) -> "Batch":
        """The tokens with these indices."""
        columns = {name: column for name, column in vars(self).items() if column is not None}
        picked: dict[str, Any] = {name: [column[row] for row in rows] for name, column in columns.items()}
        return Batch(**picked)

    @classmethod
    def of(
        cls,
        tokens: Mapping[int, Sequence[int]] | Mapping[tuple[int, ...], Sequence[int]],
        *,
        start: Mapping[int, int] | None = None,
        logits: Literal["all", "last", "none"] = "all",
    ) -> "Batch":
        """One run of tokens for each sequence, or tuple of sequences. `start` gives first positions."""
        if logits not in ("all", "last", "none"):
            raise InvalidArgument(f"logits must be 'all', 'last' or 'none', not {logits!r}")
        flat: list[int] = []
        seqs: list[int | tuple[int, ...]] = []
        positions: list[int | None] = []
        wanted: list[bool] = []
        unused = dict(start or {})
        for seq, run in tokens.items():
            starts = {unused.pop(member) for member in (seq if isinstance(seq, tuple) else (seq,)) if member in unused}
            if len(starts) > 1:
                raise InvalidArgument(f"sequences {seq} share their tokens, so they cannot start at {sorted(starts)}")
            for i, token in enumerate(run):
                flat.append(token)
                seqs.append(seq)
                positions.append(starts.pop() if starts else None)
                wanted.append(logits == "all" or (logits == "last" and i == len(run) - 1))
        if unused:
            raise InvalidArgument(f"start names sequence {next(iter(unused))!r}, which has no tokens")
        return cls(flat, seqs, positions if start else None, None if logits == "all" else wanted)
