"""What both vLLM targets do with an engine core between requests."""

from collections.abc import Callable, Iterable
from typing import Any

from kvcheck import Declined, Stuck, Update

STEPS_TO_IDLE = 200


def has_work(core: Any) -> bool:
    return bool(core.scheduler.has_requests() or core.batch_queue)


def come_to_rest(core: Any, step: Callable[[], Iterable[Update]]) -> list[Update]:
    """Every request has ended, but steps and transfers may still be in flight."""
    updates: list[Update] = []
    for _ in range(STEPS_TO_IDLE):
        if not has_work(core):
            return updates
        updates += step()
    raise Stuck("every request has ended, but the engine does not come to rest")


def reset_the_cache(engine: Any, preempts: bool) -> None:
    """And the connector's. With `preempts`, it takes the blocks of running requests."""
    try:
        done = engine.reset_prefix_cache(preempts, reset_connector=True)
    except RuntimeError as error:
        if "not supported yet" not in str(error):
            raise
        done = False
    if not done:
        raise Declined("some blocks are in use")
