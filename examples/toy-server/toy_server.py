"""A completions server that remembers its last text. Usage: toy_server.py MODEL N_CTX"""

import json
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np

from kvengine import Batch, Context, Model

context = Context(Model.load(sys.argv[1]), n_ctx=int(sys.argv[2]), n_seq_max=1, swa_full=True)
held: list[int] = []


def complete(prompt: list[int], max_tokens: int, cache_prompt: bool, **ignored: Any) -> Iterator[dict[str, Any]]:
    reused = 0
    while cache_prompt and reused < min(len(held), len(prompt) - 1) and held[reused] == prompt[reused]:
        reused += 1
    if context.model.memory_spec.states and reused < len(held):  # a state cannot be rewound
        reused = 0
    context.memory.seq_rm(0, reused)
    del held[reused:]
    new = prompt[reused:]
    for _ in range(max_tokens):
        logits = context.decode(Batch.of({0: new}))[-1].astype(float)
        held.extend(new)
        new, top = [int(logits.argmax())], np.sort(logits - np.logaddexp.reduce(logits))[:-6:-1]
        token = {"id": new[0], "logprob": top[0], "top_logprobs": [{"logprob": each} for each in top]}
        yield {"choices": [{"logprobs": {"content": [token]}}]}
    yield {"usage": {"prompt_tokens_details": {"cached_tokens": reused}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if len(request["prompt"]) + request["max_tokens"] > context.options.n_ctx:
            return self.send_error(400, "the request is longer than the context")
        self.send_response(200)
        self.end_headers()
        for event in complete(**request):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        return None


HTTPServer.request_queue_size = 128
server = HTTPServer(("127.0.0.1", 0), Handler)
print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
