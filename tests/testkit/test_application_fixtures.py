"""Fixtures for an application's tests, each tried with the program that would use it."""

import base64
import io
import json
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import pytest

import kvcheck
from kvengine import Batch, Context, Model, ModelError
from kvengine.ext import architectures

llama_cpp, transformers = pytest.mark.needs("llama.cpp"), pytest.mark.needs("transformers", "consumers")
TEXT = "The capital of France is Paris, and the café is the café."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}}]
HI = [{"role": "user", "content": "Hi"}]
TOKENS = [5, 40, 77, 9, 120]


def post(url, path, **body):
    request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=30) as reply:
        return json.load(reply)


def logits_of(model):
    return Context(model).decode(Batch(TOKENS, [0] * len(TOKENS)))


def best_logprob(url, prompt=TOKENS, **more):
    reply = post(url, "/completion", prompt=prompt, n_predict=1, n_probs=1, temperature=0, cache_prompt=False, **more)
    return reply["completion_probabilities"][0]["top_logprobs"][0]["logprob"]


def expected_logprob(model):
    row = logits_of(model)[-1]
    return pytest.approx(row.max() - np.logaddexp.reduce(row), abs=5e-3)


def said_by(path, prompt):
    model, tokens = Model.load(path), []
    context, texts = Context(model), gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    while texts[prompt[-1]] != "<|im_end|>" and len(tokens) < 40:
        prompt = [int(context.decode(Batch(prompt, [0] * len(prompt)))[-1].argmax())]
        tokens.append(texts[prompt[0]])
    return tokens


@pytest.mark.parametrize("arch", [each.name for each in architectures()])
def test_every_architecture_says_a_text_and_ends(tiny_model_path, arch):
    assert said_by(tiny_model_path(arch, says="one two three"), [7, 8]) == ["one", "Ġtwo", "Ġthree", "<|im_end|>"]


@pytest.mark.parametrize("text", ["4", "42", "a a a a a a a", "x" * 4096, "ab " * 500, " \n", "yes yes"], ids=len)
def test_any_text_can_be_said(tiny_model_path, text):
    said = "".join(said_by(tiny_model_path("llama", says=text), [10])[:-1])
    assert said.replace("Ġ", " ").replace("Ċ", "\n") == text


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("llama --says ''", "from 1 to 4,096 bytes"),
        ("llama --says hello --set n_vocab=260", "leaves no room"),
        ("bert --says hello", "needs an exact architecture"),
        ("llama --vision", "only gemma3"),
        ("llama --keep-tokenizer", "needs --like"),
        ("llama --dtype q4", "q4_k_m"),
        ("bert --set n_head=5", "a multiple of n_head=5"),
        ("bert --set window=5", "unknown hyperparameter"),
    ],
)
def test_what_cannot_be_made_is_refused_and_leaves_nothing(command, flags, error):
    done = command(f"make {flags} -o out.gguf")
    assert (done.exit_code, error in done.stderr, [*Path().glob("*.gguf")]) == (2, True, []), done.output


@llama_cpp
@pytest.mark.needs("consumers")
@pytest.mark.parametrize("arch", ["llama", "gemma2", "mamba2"])
def test_the_openai_client_gets_the_text_whole_or_streamed(llama_server, arch):
    import openai

    chat = openai.OpenAI(base_url=llama_server(arch, says=TEXT), api_key="none").chat.completions
    [choice] = chat.create(model="tiny", messages=HI).choices
    assert (choice.message.content, choice.finish_reason) == (TEXT, "stop")
    pieces = [chunk.choices[0].delta.content for chunk in chat.create(model="tiny", messages=HI, stream=True)]
    assert ("".join(filter(None, pieces)), len(pieces) > 8) == (TEXT, True)


@llama_cpp
def test_llama_server_returns_a_tool_call_and_takes_its_result(llama_server):
    url = llama_server(says=CALL)
    [choice] = post(url, "/v1/chat/completions", messages=HI, tools=TOOLS)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "rain"}
    prompt = post(url, "/apply-template", messages=[*HI, choice["message"], result], tools=TOOLS)["prompt"]
    assert all(part in prompt for part in ("Forecasts.", '"Oslo"', "tool\nrain"))


@llama_cpp
def test_llama_server_sets_reasoning_apart(llama_server):
    message = post(llama_server(says="<think>Let me see.</think>Yes."), "/v1/chat/completions", messages=HI)["choices"][
        0
    ]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Let me see.", "Yes.")


@transformers
def test_a_pipeline_says_the_text(tiny_model_path):
    from transformers import pipeline

    chat = pipeline("text-generation", str(tiny_model_path("gemma3", format="hf", says=TEXT)))(HI)
    assert chat[0]["generated_text"][-1]["content"] == TEXT


@pytest.mark.needs("mlx-lm")
def test_mlx_lm_says_the_text(tiny_model_path):
    import mlx.core as mx
    import mlx_lm

    mx.disable_compile()
    model, tokenizer = mlx_lm.load(str(tiny_model_path("llama", format="hf", says=TEXT)))
    assert mlx_lm.generate(model, tokenizer, tokenizer.apply_chat_template(HI, add_generation_prompt=True)) == TEXT


@transformers
def test_the_template_takes_tools_lists_and_reasoning_and_marks_the_assistant(tiny_model_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model_path("llama", format="hf"))
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": "yes"},
    ]
    encoded = tokenizer.apply_chat_template(messages, tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True)
    assert all(part in tokenizer.decode(encoded["input_ids"]) for part in ("Forecasts.", "user\nRain?", "tool\nyes"))
    marked = [token for token, mark in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if mark]
    assert tokenizer.decode(marked) == f"<think>Ask.</think>{CALL}<|im_end|>"


@transformers
@pytest.mark.parametrize("arch", ["llama", "gemma3", "granitehybrid"])
def test_peft_gives_the_logits_of_the_merged_model(tiny_model_path, arch):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny_model_path(arch, format="hf"))
    adapted = PeftModel.from_pretrained(base, tiny_model_path(arch, format="hf", adapter=True))
    model = kvcheck.tiny_model(arch)
    wanted = logits_of(kvcheck.tiny_adapter(model).merged())
    np.testing.assert_allclose(adapted(torch.tensor([TOKENS])).logits[0].detach(), wanted, atol=1e-3)
    assert np.abs(wanted - logits_of(model)).max() > 0.1


@llama_cpp
@pytest.mark.parametrize("arch", ["llama", "mamba2"])
def test_llama_server_gives_the_logits_of_the_merged_model_at_each_scale(llama_server, tiny_model_path, arch):
    url = llama_server(arch, "--lora", tiny_model_path(arch, adapter=3))
    adapter = kvcheck.tiny_adapter(kvcheck.tiny_model(arch), 3)
    for scale in (1.0, 0.5, 0.0):
        assert best_logprob(url, lora=[{"id": 0, "scale": scale}]) == expected_logprob(adapter.merged(scale))


def image_part(png):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }


def picture(colour):
    from PIL import Image

    return Image.new("RGB", (32, 32), colour)


@llama_cpp
@transformers
def test_llama_server_and_transformers_see_the_same_picture(llama_server, tiny_model_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    url, folder = llama_server("gemma3", vision=True), tiny_model_path("gemma3", format="hf", vision=True)
    model, loading = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    processor, served, computed = AutoProcessor.from_pretrained(folder), [], []
    for colour in ("red", "blue"):
        picture(colour).save(png := io.BytesIO(), "png")
        marker = post(url, "/apply-template", messages=[{"role": "user", "content": [image_part(png)]}])["prompt"]
        prompt = marker.replace("user\n", "user\n\n\n").replace(
            "<|im_end|>", "\n\n<|im_end|>"
        )  # as the processor has it
        body = {"prompt_string": prompt, "multimodal_data": [base64.b64encode(png.getvalue()).decode()]}
        served.append(best_logprob(url, prompt=body))
        messages = [{"role": "user", "content": [{"type": "image", "image": picture(colour)}]}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        computed.append(model(**inputs).logits[0, -1].log_softmax(-1).max().item())
    assert served == pytest.approx(computed, abs=5e-3)
    assert abs(computed[0] - computed[1]) > 1e-2


@llama_cpp
@transformers
def test_both_formats_of_bert_give_the_same_embedding(llama_server, tiny_model_path):
    from transformers import AutoModel, AutoTokenizer

    folder, text = tiny_model_path("bert", format="hf"), "Hello, world 42"
    model, loading = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    mean = model(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt"))[0][0].mean(0).detach()
    served = post(llama_server("bert"), "/v1/embeddings", input=text)["data"][0]["embedding"]
    np.testing.assert_allclose(served, mean / mean.norm(), atol=2e-3)


@llama_cpp
@transformers
def test_both_formats_of_the_reranker_give_the_same_scores(llama_server, tiny_model_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder, documents = tiny_model_path("bert-reranker", format="hf"), ["cats purr", "2 dogs bark!"]
    inputs = AutoTokenizer.from_pretrained(folder)(["who purrs?"] * 2, documents, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[:, 0].tolist()
    results = post(llama_server("bert-reranker"), "/v1/rerank", query="who purrs?", documents=documents)["results"]
    assert {each["index"]: each["relevance_score"] for each in results} == pytest.approx(
        dict(enumerate(scores)), abs=2e-3
    )
    assert abs(scores[0] - scores[1]) > 1e-2


@llama_cpp
@pytest.mark.parametrize(
    ("arch", "dtype", "kind"),
    [("llama", "q4_0", "Q4_0"), ("llama", "q4_k_m", "Q4_K"), ("gemma3", "q6_k", "Q6_K"), ("olmo2", "q4_k", "Q4_K")],
)
def test_a_quantised_file_has_its_type_and_runs(llama_server, tiny_model_path, arch, dtype, kind):
    path = tiny_model_path(arch, dtype=dtype)
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1]
    assert types.count(kind) > len(types) / 2
    assert np.isfinite(best_logprob(llama_server(path)))


@pytest.mark.needs("llama.cpp", "newest-llama.cpp")
@pytest.mark.parametrize("is_newest", [False, True])
def test_llama_server_drafts_with_an_mtp_head(command, newest_llama_cpp, is_newest):
    from kvcheck.tiny_server import start_llama_server

    lib = newest_llama_cpp if is_newest else kvcheck.load_target("llama.cpp").build.library
    assert command(f"make qwen35 --set nextn_predict_layers=1 --lib {lib} -o mtp.gguf").exit_code == 0
    server = start_llama_server(Path("mtp.gguf"), ["--spec-type", "draft-mtp"], str(lib))
    try:
        assert post(server.url, "/completion", prompt=TOKENS, n_predict=12, temperature=0)["timings"]["draft_n"] > 0
    finally:
        server.close()


@pytest.mark.parametrize(("first", "second"), [("a", "b.gguf"), ("a.gguf", "b"), ("a.gguf", "b.gguf")])
def test_a_model_that_is_loaded_and_saved_keeps_its_tokenizer(tmp_path, first, second):
    model = kvcheck.tiny_model("llama")
    model.save(tmp_path / first)
    Model.load(tmp_path / first).save(tmp_path / second)
    Model.load(tmp_path / second).save(tmp_path / "again")
    model.save(tmp_path / "plain")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


def write_pieces(folder, *, adds_space):
    """A tokenizer of Llama 2's kind, as SentencePiece trains it and transformers saves it. Returns the first."""
    import sentencepiece
    from transformers import LlamaTokenizer

    (source := folder.with_name("source")).mkdir()
    with (source / "tokenizer.model").open("wb") as file:
        sizes = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2}
        spaces = {"add_dummy_prefix": adds_space, "remove_extra_whitespaces": False}
        train = sentencepiece.SentencePieceTrainer.train
        train(sentence_iterator=iter([TEXT]), model_writer=file, normalization_rule_name="identity", **sizes, **spaces)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    tokenizer = LlamaTokenizer.from_pretrained(source, add_prefix_space=adds_space, add_bos_token=True)
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))


@llama_cpp
@transformers
@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_tokenizer_is_kept_in_both_formats(tmp_path, llama_server, adds_space):
    from transformers import AutoTokenizer

    kvcheck.tiny_model("llama", n_vocab=320).save(tmp_path / "a")
    text = "The café is in Paris,\nin  Françe."
    wanted = write_pieces(tmp_path / "a", adds_space=adds_space).encode(text, add_bos=True)
    Model.load(tmp_path / "a").save(tmp_path / "b.gguf")
    Model.load(tmp_path / "b.gguf").save(tmp_path / "c")
    url, tokenizer = llama_server(tmp_path / "b.gguf"), AutoTokenizer.from_pretrained(tmp_path / "c")
    assert post(url, "/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text) == wanted
    assert tokenizer.decode(wanted[1:]) == text
    assert post(url, "/v1/chat/completions", messages=HI, max_tokens=2)["usage"]["completion_tokens"] == 2


def test_a_damaged_tokenizer_is_not_silently_dropped(tmp_path):
    kvcheck.tiny_model("llama").save(tmp_path / "a")
    (tmp_path / "a/tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"the tokenizer of .* cannot be read"):
        Model.load(tmp_path / "a").save(tmp_path / "b.gguf")


@pytest.mark.needs("consumers")
def test_the_sentencepiece_file_gives_the_same_ids(tiny_model_path):
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(str(tiny_model_path("llama", format="hf") / "tokenizer.model"))
    assert (pieces.encode("a é\n"), pieces.vocab_size()) == ([*"a é\n".encode()], 288)


@llama_cpp
def test_a_gguf_like_another_keeps_its_tokenizer(llama_server, tiny_model_path):
    real = tiny_model_path("llama", says="some long words", n_vocab=400, n_layer=6)
    url = llama_server(tiny_model_path(like=real, keep_tokenizer=True))
    assert post(url, "/detokenize", tokens=[257, 258])["content"] == "some long"


@transformers
def test_a_folder_like_another_keeps_its_tokenizer(tiny_model_path):
    from transformers import AutoConfig, AutoTokenizer

    real = tiny_model_path("llama", format="hf", says="some long words", n_vocab=400, n_layer=6)
    tiny = tiny_model_path(like=real / "config.json", format="hf", keep_tokenizer=True)
    tokenizer, config = AutoTokenizer.from_pretrained(tiny), AutoConfig.from_pretrained(tiny)
    assert (tokenizer.decode([257, 258]), config.vocab_size, config.eos_token_id) == ("some long", 400, 262)


@transformers
def test_a_config_that_transformers_cannot_build_is_passed_on_to_the_engines_that_can(command):
    text = {"model_type": "llama", "hidden_act": "situ"}
    Path("config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))
    done = command("make --like config.json -o tiny")
    assert (done.exit_code, "llama.cpp has it: `kvcheck make kimi-k3 -o tiny.gguf`" in done.stderr) == (2, True), (
        done.stderr
    )
