import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx2

from tests.support import ROOT, read_spans

EXAMPLE = ROOT / "examples" / "refund_agent"
STORY = [
    ("get_order", "ok", []),
    *[("track_return", "ok", [])] * 3,
    ("track_return", "blocked", ["no_loop"]),
    ("issue_refund", "blocked", ["write_approval"]),
    ("issue_refund", "ok", []),
]


def demo(*args):
    command = [sys.executable, EXAMPLE, *args]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def stories():
    return [
        [(s["name"], s["status"], s["rules"]) for s in read_spans(run) if s["type"] == "tool"]
        for run in Path("traces").iterdir()
    ]


def test_the_agent_is_refused_twice_approved_shown_and_graded_on_every_run():
    for _ in range(2):
        done = demo()
        assert (done.returncode, done.stderr) == (0, "")
    conversation, shown, graded = done.stdout.split("$ checkrail ")
    assert stories() == [STORY, STORY]
    assert "dana@example.com" in conversation and "dana@example.com" not in shown
    assert "write_approval" in shown and "no_loop" in graded


def test_it_runs_against_an_endpoint_and_a_rejected_refund_is_not_made(monkeypatch):
    complete = runpy.run_path(str(EXAMPLE / "scripted.py"))["complete"]

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers["content-length"]))
            reply = complete(httpx2.Request("POST", self.path, content=sent))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(reply.content)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        done = demo("--base-url", url, "--model", "local", "--ask")
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert stories() == [[*STORY[:-1], ("issue_refund", "blocked", ["write_approval"])]]
