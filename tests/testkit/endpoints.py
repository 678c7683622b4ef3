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
        self.server.n_requests += 1
        with contextlib.suppress(OSError):  # an abort
            self.answer()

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
