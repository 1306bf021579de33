"""A server on loopback that gives canned replies, and what engines say of themselves."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

CONFIG = {
    "weight_transfer_config": {"backend": "pydist"},
    "model_config": {"dtype": "torch.float32"},
    "parallel_config": {"tensor_parallel_size": 1, "pipeline_parallel_size": 1},
}
SGLANG = {"internal_states": [], "version": "1.0.1", "tp_size": 1, "pydist": "9.9"}


@contextmanager
def answering(*replies):
    """A server that gives these in turn: a status, bytes, or JSON. Also yields the keys it got."""
    left, keys = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            keys.append(self.headers["Authorization"])
            reply = left.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST, log_message = do_GET, lambda *_: None

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", keys
        finally:
            server.shutdown()
