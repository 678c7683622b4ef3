"""What `kvcheck make` writes runs in other engines' own front ends. KVCHECK_SWEEP=1 tries every architecture."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvcheck
import kvengine
from kvcheck.models import building
from kvcheck.models.hf.mlx_folder import save_for_mlx_lm
from kvengine.ext import architectures

CHAT = [{"role": "user", "content": "Héllo  there"}]
PROMPT = "<|im_start|>user\nHéllo  there<|im_end|>\n<|im_start|>assistant\n"
NOT_IN = {
    "llama.cpp": {"lfm3", "deepseek32", "glm-dsa"},
    "transformers": {"rwkv7", "qwen3vl"},
    "mlx-lm": {"bloom", "gemma3n", "gpt-oss", "lfm3", "llama4", "glm-dsa"},
}


def tried_in(engine, *few):
    every = [a.name for a in architectures() if a.name not in NOT_IN[engine]]
    marks = pytest.mark.needs(engine)
    names = every if os.environ.get("KVCHECK_SWEEP") else few
    return pytest.mark.parametrize("arch", [pytest.param(name, marks=marks) for name in names])


def greedy(model, tokens, n):
    context, continuation = kvengine.Context(model, n_ctx=128), []
    for _ in range(n):
        tokens = [int(context.decode(kvengine.Batch.of({0: tokens}))[-1].argmax())]
        continuation += tokens
    return continuation


def ask(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def llama_server(model, log):
    library = kvcheck.load_target("llama.cpp").build.library
    program = next(
        filter(Path.exists, (library.with_name("llama-server"), library.parents[1] / "bin/llama-server")), None
    )
    if program is None:
        pytest.skip("this llama.cpp build has no llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "512", "-np", "1"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                assert server.poll() is None, log.read_text()[-2000:]
                assert time.monotonic() < deadline
                with contextlib.suppress(OSError):
                    if ask(port, "GET", "/health")[0] == 200:
                        break
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def chat_in_llama_server(path, tmp_path):
    with llama_server(path, tmp_path / "log") as port:
        status, reply = ask(port, "POST", "/v1/chat/completions", {"messages": CHAT, "max_tokens": 16, "seed": 1})
        assert status == 200, reply
        assert reply["choices"][0]["message"]["content"]
        assert ask(port, "POST", "/apply-template", {"messages": CHAT})[1]["prompt"] == PROMPT
        assert ask(port, "POST", "/tokenize", {"content": "é<|im_end|>"})[1]["tokens"][-1] == 259


@tried_in("llama.cpp", "llama", "gemma3", "rwkv7", "qwen3next")
def test_llama_server_answers_a_chat(arch, tiny_model_path, tmp_path):
    chat_in_llama_server(tiny_model_path(arch), tmp_path)


@tried_in("llama.cpp", "jamba")
@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0"])
def test_llama_server_answers_with_narrow_weights(arch, dtype, tiny_model_path, tmp_path):
    chat_in_llama_server(tiny_model_path(arch, dtype=dtype), tmp_path)


@tried_in("transformers", "llama", "gpt2", "lfm2")
def test_transformers_pipeline_continues_a_chat_as_the_engine_does(arch, tiny_model_path):
    import transformers

    pipeline = transformers.pipeline("text-generation", tiny_model_path(arch, format="hf"), device="cpu")
    tokens = pipeline.tokenizer.encode(PROMPT)
    assert pipeline.tokenizer.decode(tokens) == PROMPT
    reply = pipeline(CHAT, max_new_tokens=6, do_sample=False)[0]["generated_text"][-1]["content"]
    assert reply == pipeline.tokenizer.decode(greedy(kvcheck.tiny_model(arch), tokens, 6))


@tried_in("mlx-lm", "llama", "granitehybrid", "rwkv7")
def test_mlx_lm_generates_as_the_engine_does(arch, tiny_model_path):
    import mlx_lm

    hparams = {"window": 64} if arch == "gemma2" else {}  # mlx-lm's has no window
    model, tokenizer = mlx_lm.load(tiny_model_path(arch, format="hf", **hparams))
    tokens = tokenizer.encode(PROMPT)
    wanted = tokenizer.decode(greedy(kvcheck.tiny_model(arch, **hparams), tokens, 6))
    reply = mlx_lm.generate(model, tokenizer, tokens, max_tokens=6).replace("Ā", "\0")  # it leaves byte 0 undecoded
    assert reply.strip() == wanted.strip()


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize(("arch", "hparams"), [("gemma3n", {}), ("gpt-oss", {}), ("llama4", {"n_expert_used": 1})])
def test_mlx_lm_generates_from_a_folder_in_its_own_layout(arch, hparams, tmp_path):
    import mlx_lm

    save_for_mlx_lm(tiny := kvcheck.tiny_model(arch, **hparams), tmp_path)
    model, tokenizer = mlx_lm.load(tmp_path)
    tokens = tokenizer.encode("Hi")
    replies = mlx_lm.stream_generate(model, tokenizer, tokens, max_tokens=4)
    assert [reply.token for reply in replies] == greedy(tiny, tokens, 4)


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize("arch", ["falcon-h1", "llama4"])
def test_a_folder_for_mlx_lm_keeps_its_dtype(arch, tmp_path):
    save_for_mlx_lm(kvcheck.tiny_model(arch, **({"n_expert_used": 1} if arch == "llama4" else {})), tmp_path, "bf16")
    assert {each.dtype.name for each in load_file(tmp_path / "model.safetensors").values()} == {"bfloat16"}


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize("arch", ["bloom", "lfm3"])
def test_no_folder_is_written_for_an_architecture_that_mlx_lm_lacks(arch, tmp_path):
    with pytest.raises(kvengine.ModelError, match=f"mlx-lm cannot load this {arch}.*not supported"):
        save_for_mlx_lm(kvcheck.tiny_model(arch), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.needs("mlx-lm")
def test_a_real_folder_is_left_as_it_was_when_mlx_lm_gets_a_copy(tmp_path):
    source = tmp_path / "real"
    building.build_model("qwen2_moe", {"format": "hf"}).save(source)
    (source / "config.json").write_text(config := json.dumps(json.loads((source / "config.json").read_text())))
    save_for_mlx_lm(building.open_model(source), tmp_path / "copy")
    assert (source / "config.json").read_text() == config


def make(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "kvcheck", "make", *map(str, arguments)], capture_output=True, text=True, check=False
    )


@pytest.mark.needs("mlx-lm")
def test_make_writes_a_folder_for_mlx_lm(tmp_path):
    import mlx_lm

    assert make("gpt-oss", "-o", tmp_path, "--for-mlx-lm").returncode == 0
    assert mlx_lm.generate(*mlx_lm.load(tmp_path), "Hi", max_tokens=4)


def test_make_takes_either_spelling_hyperparameters_and_a_dtype(tmp_path):
    path = tmp_path / "x.gguf"
    assert make("GPT_OSS", "-o", path, "--set", "window=3", "--seed", "2", "--dtype", "f16").returncode == 0
    made, wanted = kvengine.Model.load(path), kvcheck.tiny_model("gpt-oss", 2, window=3)
    assert made.hparams == wanted.hparams
    assert np.array_equal(made.weights["output.weight"], wanted.weights["output.weight"].astype(np.float16))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--set", "n_head=3"], "multiple of n_head_kv"), (["--dtype", "q8_0"], "cannot hold q8_0")],
)
def test_make_names_a_mistake_and_writes_nothing(arguments, cause, tmp_path):
    done = make("llama", "-o", tmp_path / "folder", *arguments)
    assert done.returncode == 2
    assert cause in " ".join(done.stderr.split())
    assert not list(tmp_path.iterdir())
