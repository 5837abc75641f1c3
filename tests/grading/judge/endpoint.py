"""A loopback server that speaks OpenAI's and Anthropic's APIs, and says what it is told to."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


def cite(prompt, score=2, reason="Sound."):
    """A good verdict, which cites the last span that the prompt shows."""
    return json.dumps({"score": score, "reason": reason, "span_ids": span_ids(prompt)[-1:]})


def span_ids(prompt):
    return re.findall(r'^\{"span_id": "([^"]+)"', prompt, re.M)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        server.received.append(body)
        messages = json.loads(body)["messages"]
        step = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if step is HANG:
            server.closing.wait(30)
            return
        said = step("\n".join(m["content"] for m in messages)) if callable(step) else step
        if isinstance(said, int):
            reply = {"error": {"type": "error", "message": "no"}}
        elif self.path.endswith("/chat/completions"):
            reply = {"choices": [{"index": 0, "message": {"role": "assistant", "content": said}}]}
        else:
            reply = {"type": "message", "content": [{"type": "text", "text": said}]}
        data = json.dumps(reply).encode()
        with suppress(OSError):
            self.send_response(said if isinstance(said, int) else 200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *args):
        pass


@contextmanager
def endpoint(*script):
    """Each request takes the next step, and the last repeats: text, a status, a function, HANG."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.received, server.closing = list(script), [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
