"""Keeping to `--time`."""

import contextlib
import math
import time
from collections.abc import Iterator

from kvcheck.errors import OutOfTime
from kvcheck.workers.pool import Pool

_GRACE = 0.04
"""Of the run's time, for what is under way at its end."""
_LEAST = 10
"""Seconds. To start a worker and load a model may take several."""


@contextlib.contextmanager
def time_limit(seconds: float | None, start: float, *pools: Pool | None) -> Iterator[float]:
    """Gives the time after which no case should begin. A little later the block ends, whatever the pools are doing."""
    with contextlib.suppress(OutOfTime):
        for pool in filter(None, pools) if seconds is not None else ():
            pool.stop_at(max(start + max((seconds or 0) * (1 + _GRACE), _LEAST), time.monotonic() + 0.1))
        yield math.inf if seconds is None else start + seconds
