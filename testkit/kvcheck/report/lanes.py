"""A picture's lane in a JSON report: each run of positions with one mark, as "first last shade letter meaning"."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping

from kvcheck.cases.files import MOST_TOKENS
from kvcheck.cases.picture import Mark, Shade


def as_runs(lane: Mapping[int, Mark]) -> Iterator[str]:
    for (_, mark), run in itertools.groupby(enumerate(sorted(lane)), lambda at: (at[1] - at[0], lane[at[1]])):
        positions = [pos for _, pos in run]
        yield f"{positions[0]} {positions[-1]} {mark.shade.name.lower()} {mark.letter} {mark.meaning}"


class StoredLane(Mapping[int, Mark]):
    """It stays in runs, so that it takes no more memory than its text."""

    def __init__(self, runs: Iterable[str]) -> None:
        parts = sorted((run.split(" ", 4) for run in runs), key=lambda part: int(part[0]))
        self._spans = [range(int(first), int(last) + 1) for first, last, *_ in parts]
        self._marks = [Mark(letter, Shade[shade.upper()], meaning) for _, _, shade, letter, meaning in parts]
        if sum(abs(span.stop - span.start) for span in self._spans) > 2 * MOST_TOKENS:
            raise ValueError("a picture in it has more tokens than a case can")
        if any(one.stop > other.start for one, other in itertools.pairwise(self._spans)):
            raise ValueError("a picture in it has two marks at one position")

    def __getitem__(self, pos: int) -> Mark:
        i = bisect.bisect_right(self._spans, pos, key=lambda span: span.start) - 1
        if i < 0 or pos not in self._spans[i]:
            raise KeyError(pos)
        return self._marks[i]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._spans)

    def __len__(self) -> int:
        return sum(map(len, self._spans))
