"""A one-token decode of tiny llama, beside transformers and llama.cpp on the same weights."""

import contextlib
import importlib.util
import time

import pytest

import kvcheck
from kvengine import Batch, Context

PROMPT, N_STEPS = list(range(1, 17)), 32


def engine_steps(model, backend):
    context = Context(model, n_seq_max=1, backend=backend)

    def prepare():
        context.memory.clear()
        context.decode(Batch.of({0: PROMPT}))

    return prepare, lambda i: context.decode(Batch([5], [0]))


def transformers_steps(folder, backend):
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(backend)
    token, held = torch.tensor([[5]], device=backend), {}

    @torch.inference_mode()
    def prepare():
        held["cache"] = model(torch.tensor([PROMPT], device=backend)).past_key_values

    @torch.inference_mode()
    def step(i):
        return model(token, past_key_values=held["cache"]).logits.cpu()

    return prepare, step


def llama_cpp_steps(model, backend):
    session = kvcheck.load_target("llama.cpp", backend=backend).open(model, kvcheck.ContextOptions(n_seq_max=1))
    n = len(PROMPT)

    def prepare():
        session.clear()
        session.decode(Batch(PROMPT, [(0,)] * n, list(range(n)), [True] * n))

    return prepare, lambda i: session.decode(Batch([5], [(0,)], [n + i], [True]))


def best_times(benchmark, engines, clock):
    """Seconds a token. The engines take turns, so that a busy machine slows all alike."""
    best = dict.fromkeys(engines, float("inf"))

    def one_round():
        for name, (prepare, step) in engines.items():
            prepare()
            start = clock()
            for i in range(N_STEPS):
                step(i)
            best[name] = min(best[name], (clock() - start) / N_STEPS)

    benchmark.pedantic(one_round, rounds=30)
    benchmark.extra_info.update({f"{name}, us": round(seconds * 1e6) for name, seconds in best.items()})
    print(benchmark.extra_info)
    return best


@pytest.mark.needs("transformers", "llama.cpp")
def test_decode_on_the_cpu_is_three_times_as_fast_as_transformers(benchmark, tiny_model, tiny_model_path):
    engines = {
        "kvengine": engine_steps(tiny_model("llama"), "cpu"),
        "transformers": transformers_steps(tiny_model_path("llama", format="hf"), "cpu"),
        "llama.cpp": llama_cpp_steps(tiny_model("llama"), "cpu"),
    }
    best = best_times(benchmark, engines, time.thread_time)
    assert best["transformers"] / best["kvengine"] >= 3


@pytest.mark.needs("cuda")
def test_decode_on_cuda_beside_whichever_peers_can_use_the_card(benchmark, tiny_model, tiny_model_path):
    engines = {backend: engine_steps(tiny_model("llama"), backend) for backend in ("cpu", "cuda")}
    if importlib.util.find_spec("transformers") and importlib.import_module("torch").cuda.is_available():
        engines["transformers"] = transformers_steps(tiny_model_path("llama", format="hf"), "cuda")
    with contextlib.suppress(kvcheck.UsageError):
        engines["llama.cpp"] = llama_cpp_steps(tiny_model("llama"), "cuda")
    best_times(benchmark, engines, time.perf_counter)
    assert engines["cuda"][1](0) == pytest.approx(engines["cpu"][1](0), abs=1e-4)
