"""Put a sequence from `verify` through a live guard."""

import warnings
from datetime import datetime

from checkrail import Guard, PolicyWarning


class CleanFailure(Exception):
    pass


def moments(spans):
    """Each step's start and end, in the order of time."""
    for span in spans:
        if span["type"] != "agent" and (span["type"] != "approval" or span.get("recorded")):
            start = datetime.fromisoformat(span["start"]).timestamp()
            yield start, "start", span
            if not span.get("recorded"):
                yield start + span["latency_ms"] / 1000, "end", span


def run_live(policy, sequence):
    """Raises Denied if any call is refused. Returns the tools that the approver was asked about."""
    warnings.simplefilter("ignore", PolicyWarning)  # a sequence has only some of the tools
    now, asked = [0.0], []
    guard = Guard(
        policy,
        traces="live",
        clock=lambda: now[0],
        approver=lambda request: asked.append(request.tool) or True,
    )
    for span in sequence.spans:
        if span["type"] in ("tool", "retrieval", "model", "final"):
            declare = guard.tool(
                name=span["name"],
                write=span["write"],
                fails_cleanly=CleanFailure,
                type=span["type"].replace("final", "tool"),
            )
            if span["type"] != "final":
                declare(lambda **arguments: None)
    roots = {span["trace_id"]: span for span in sequence.spans if span["type"] == "agent"}
    calls = {}
    for now[0], event, span in sorted(moments(sequence.spans), key=lambda moment: moment[0]):
        root = roots[span["trace_id"]]
        with guard.session(root["session_id"], actor=root["actor"], context=root["context"]) as s:
            if span.get("recorded"):
                s.record(span["type"], span["name"], **span["args"])
            elif event == "start":
                calls[span["span_id"]] = call = s.call(
                    span["name"], span["args"], type=span["type"]
                )
                call.begin()
            elif span["status"] == "ok":
                reply = {"usage": span["usage"]} if "usage" in span else None
                calls[span["span_id"]].succeed(span.get("result"), reply)
            else:
                failure = CleanFailure if span["status"] == "error" else TimeoutError
                calls[span["span_id"]].fail(failure())
    guard.close()
    return asked


def calls_in(sequence):
    return [
        (span["name"], span["status"])
        for span in sequence.spans
        if span["type"] != "agent" and (span["type"] != "approval" or span.get("recorded"))
    ]
