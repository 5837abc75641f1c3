"""Small things that the runtime's tests share."""

import threading
from concurrent.futures import ThreadPoolExecutor

from checkrail import Denied, Guard
from tests.support import read_spans


def guard_with(*rules, settings=None, **options):
    return Guard({"defaults": False, "rules": list(rules), **(settings or {})}, **options)


def spans_of(type="tool"):
    return [span for span in read_spans("traces") if span["type"] == type]


def statuses(type="tool"):
    return [span["status"] for span in spans_of(type)]


def refusal(function, *args, **kwargs):
    """The Denied that a call raises, or None if it ran."""
    try:
        function(*args, **kwargs)
    except Denied as denial:
        return denial
    return None


def race(session, count, function):
    """Call `function(n)` from `count` threads at once, and return each one's refusal."""
    barrier = threading.Barrier(count)

    def run(n):
        barrier.wait()
        return refusal(function, n)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(session.bind(run), range(count)))


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now
