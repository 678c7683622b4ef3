"""A sound completions endpoint on our engine, on a loopback port. Subclasses give it habits and faults."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np

import kvcheck
from kvcheck.ext import common_length
from kvengine import Batch, Context


class Sound(BaseHTTPRequestHandler):
    """It speaks as vLLM does, and remembers its last text."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.reply(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if lacking := self.lacks():
            self.reply(400, {"error": f"there is no {lacking}"})
            return
        self.server.n_requests += 1
        with contextlib.suppress(OSError):  # an abort
            self.answer()

    def lacks(self):
        if self.path != "/v1/completions" or isinstance(self.body["prompt"], str):
            return "such route"
        return "n" if "n" in self.body else None

    def answer(self):
        self.send_response(200)
        self.end_headers()
        for event in self.events():
            self.wfile.write(self.written(event).encode())

    def written(self, event):
        return f"data: {json.dumps(event)}\n\n"

    def events(self):
        server, prompt = self.server, self.body["prompt"]
        self.reused = common_length(server.held, prompt[:-1]) if self.may_reuse() else 0
        server.context.memory.seq_rm(0, self.reused)
        server.held, new = prompt[: self.reused], prompt[self.reused :]
        for _ in range(self.body["max_tokens"]):
            logits = self.logits(server.context.decode(Batch.of({0: new}))[-1].astype(float))
            server.held, new = server.held + new, [int(logits.argmax())]
            yield {"choices": [self.choice(new[0], np.sort(logits - np.logaddexp.reduce(logits))[:-6:-1].tolist())]}
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": self.claim()}}}

    def may_reuse(self):
        salt, self.server.salt = self.server.salt, self.body.get("cache_salt")
        return salt == self.server.salt

    def logits(self, logits):
        return logits

    def choice(self, token, top):
        return {"token_ids": [token], "logprobs": {"token_logprobs": top[:1], "top_logprobs": [dict(enumerate(top))]}}

    def claim(self):
        return self.reused

    def reply(self, status, data, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(data).encode())


class Forking(Sound):
    """It takes `n`, and sums what its completions reuse."""

    def lacks(self):
        return None

    def events(self):
        n_reused = 0
        for index in range(self.body.get("n", 1)):
            self.index = index
            *events, _ = super().events()
            n_reused += self.reused
            yield from ({"choices": [{**event["choices"][0], "index": self.index}]} for event in events)
        yield {"usage": {"prompt_tokens_details": {"cached_tokens": n_reused}}}


class Texting(Sound):
    """Its completions take only text."""

    def lacks(self):
        return None if isinstance(self.body.get("prompt"), str) and "n" not in self.body else "such request"

    def text(self):
        return self.body["prompt"]

    def events(self):
        self.body["prompt"] = prompt = list(self.text().encode())
        *events, last = super().events()
        yield from events
        yield {"usage": {**last["usage"], "prompt_tokens": len(prompt), "completion_tokens": len(events)}}

    def choice(self, token, top):
        return {"logprobs": {**super().choice(token, top)["logprobs"], "tokens": [chr(token)]}}


class Chatting(Texting):
    """It has only the chat route. Its model's template adds nothing after the system message "verbatim"."""

    def lacks(self):
        return None if self.path == "/v1/chat/completions" and "n" not in self.body else "such request"

    def text(self):
        system, user = (message["content"] for message in self.body["messages"])
        return user if system == "verbatim" else f"{system} {user}"

    def choice(self, token, top):
        listed = {"token": chr(token), "logprob": top[0], "top_logprobs": [{"logprob": each} for each in top]}
        return {"logprobs": {"content": [listed]}}


class _Server(HTTPServer):
    request_queue_size = 128
    n_requests, held, salt = 0, (), None


@contextlib.contextmanager
def serving(handler, cache_type="f32", **hparams):
    with _Server(("127.0.0.1", 0), handler) as server:
        model = kvcheck.tiny_model("llama", **hparams)
        server.context = Context(model, n_seq_max=1, n_ctx=512, cache_type=cache_type)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
