import gc
import time

from kvcheck import tiny_model
from kvengine import Batch, Context
from kvengine.ext import Storage, allocate, bytes_needed


def least_times(benchmark, rounds, **jobs):
    """By turns and in CPU time, so that a busy machine slows all alike."""
    best = dict.fromkeys(jobs, float("inf"))

    def one_round():
        for name, job in jobs.items():
            gc.collect()
            start = time.thread_time()
            job()
            best[name] = min(best[name], time.thread_time() - start)

    benchmark.pedantic(one_round, rounds=rounds)
    benchmark.extra_info.update({f"{name}, ms": round(seconds * 1e3, 3) for name, seconds in best.items()})
    print(benchmark.extra_info)
    return best


def test_allocation_is_linear(benchmark):
    def job(n):
        tensors = [Storage(f"t{i}", (i % 7 + 1, 3)) for i in range(n)]
        return lambda: (bytes_needed(tensors), allocate(tensors))

    best = least_times(benchmark, 10, small=job(10_000), large=job(100_000))
    assert best["large"] <= 12 * best["small"]


def test_leaving_memory_unfilled_saves_time(benchmark):
    def allocation(fill):
        return lambda: allocate([Storage("cache", (2**24,))], fill=fill)

    def decodes(poison):
        context = Context(tiny_model("llama"), n_ctx=32, poison=poison)
        return lambda: (context.memory.clear(), [context.decode(Batch([5], [0])) for _ in range(32)])

    best = least_times(
        benchmark, 20, unfilled=allocation(None), zeroed=allocation(0), decodes=decodes(False), poisoned=decodes(True)
    )
    assert best["unfilled"] < best["zeroed"]
    assert best["decodes"] < best["poisoned"]
