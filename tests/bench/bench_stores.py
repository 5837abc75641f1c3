"""What a call costs on each store, early and late in a session. Redis is on loopback.

The figures are elapsed time, since a store makes its caller wait. `bench_stores.py 10000` ages
the long sessions less, and is done sooner.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from paired import report
from workload import Agent

sys.path.append(str(Path(__file__).parents[2]))
from tests.stores.servers import RedisServer

ROUNDS = 40
CALLS = 50
SMALL_WRITES_RUN = {
    "id": "write_approval",
    "kind": "approval",
    "tools": "quote",
    "when": {"args.amount": {"gt": 100}},
}


def elapsed_microseconds(run):
    started = time.perf_counter()
    run(CALLS)
    return (time.perf_counter() - started) / CALLS * 1e6


def around_the_100th(agent):
    session = agent.open("young")
    run = agent.runner(session)
    run(100 - CALLS // 2)
    with closing(session):
        return elapsed_microseconds(run)


def median_ratio(times, to):
    return statistics.median(first / second for first, second in zip(times, to, strict=True))


def compare(folder, urls, age):
    """Each store is there twice: once with young sessions only, and once with a long one."""
    timers = {}
    for store, (young, old) in urls.items():
        reader, writer = (Agent(folder, [SMALL_WRITES_RUN], w, store=young) for w in (False, True))
        veteran = Agent(folder, [SMALL_WRITES_RUN], store=old)
        late = veteran.runner(veteran.open("long"))
        late(age)
        timers[store, "read"] = lambda agent=reader: around_the_100th(agent)
        timers[store, "write"] = lambda agent=writer: around_the_100th(agent)
        timers[store, "late"] = lambda run=late: (run(CALLS), elapsed_microseconds(run))[1]
    times = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            times[name].append(timer())
    for store in urls:
        for kind in ("read", "write"):
            report(f"{store}: a {kind}, microseconds", statistics.median(times[store, kind]))
            if store == "SQLite":
                ratio = median_ratio(times[store, kind], times["memory", kind])
                report(f"{store}: a {kind} / the same in memory", ratio, 10)
        growth = median_ratio(times[store, "late"], times[store, "read"])
        report(f"{store}: the {age:,}th call of a session / the 100th", growth, 1.2)


if __name__ == "__main__":
    os.environ.setdefault("CHECKRAIL_KEY", "a key for the benchmark")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port = stack.enter_context(RedisServer(folder)).port
        urls = {
            "memory": [None, None],
            "SQLite": [f"sqlite:///{folder}/{name}.db" for name in ("young", "old")],
            "Redis": [f"redis://127.0.0.1:{port}/{db}" for db in (0, 1)],
        }
        compare(folder / "traces", urls, int(sys.argv[1]) if sys.argv[1:] else 100_000)
