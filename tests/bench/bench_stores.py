"""What a guarded call costs on each store, early and late in a session.

    python -m tests.bench.bench_stores [CALLS]

Elapsed microseconds a call, as the median of short rounds that take turns. Redis is on loopback.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from checkrail import Guard
from tests.stores.servers import RedisServer

ROUNDS = 60
CALLS_A_ROUND = 50

# With the default rules, so that each distinct call leaves a row behind.
POLICY = {
    "rules": [
        {"id": "no_delete", "kind": "forbid", "tools": "delete"},
        {"id": "order", "kind": "require", "tools": ["quote", "refund"], "after": "verify"},
        {"id": "count", "kind": "limit", "tools": ["quote", "refund"], "max": 10**9},
        {"id": "write_approval", "kind": "approval", "tools": "refund",
         "when": {"args.amount": {"gt": 500}}},
        {"id": "amount", "kind": "forbid", "tools": "quote", "when": {"args.amount": {"gt": 500}}},
    ]
}  # fmt: skip


class Worker:
    def __init__(self, store, folder):
        self.guard = Guard(POLICY, store=store, traces=folder / "traces")
        self.guard.declare("delete")
        self.verify = self.guard.tool(lambda: True, name="verify")
        self.tools = {
            kind: self.guard.tool(lambda customer, order, amount: "done", name=name, write=write)
            for kind, name, write in [("read", "quote", False), ("write", "refund", True)]
        }
        self.orders = itertools.count()

    def time(self, kind, calls):
        tool, began = self.tools[kind], time.perf_counter()
        for order in itertools.islice(self.orders, calls):
            tool("u17", f"W{order}", 80)
        return (time.perf_counter() - began) / calls * 1e6

    def early(self, kind):
        with self.guard.session():
            self.verify()
            self.time(kind, 100 - CALLS_A_ROUND // 2)
            return self.time(kind, CALLS_A_ROUND)

    def age(self, calls):
        with self.guard.session("long"):
            self.verify()
            self.time("read", calls)

    def late(self, kind):
        with self.guard.session("long"):
            self.time(kind, 100 - CALLS_A_ROUND // 2)
            return self.time(kind, CALLS_A_ROUND)


def main(calls):
    os.environ.setdefault("CHECKRAIL_KEY", "a key for the benchmark")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(folder))
        stores = {
            "memory": [None, None],
            "SQLite": [f"sqlite:///{folder}/{name}.db" for name in ("young", "old")],
            "Redis": [f"redis://127.0.0.1:{redis.port}/{db}" for db in (0, 1)],
        }
        workers = {name: [Worker(url, folder) for url in urls] for name, urls in stores.items()}
        for _, old in workers.values():
            old.age(calls)
        print(f"{'':14}{'call 100':>10}{f'call {calls:,}':>14}{'late/early':>12}{'/memory':>9}")
        for kind in ("read", "write"):
            rounds = [
                {
                    name: (young.early(kind), old.late(kind))
                    for name, (young, old) in workers.items()
                }
                for _ in range(ROUNDS)
            ]
            for name in workers:
                figures = [
                    (*each[name], each[name][1] / each[name][0], each[name][0] / each["memory"][0])
                    for each in rounds
                ]
                early, late, growth, ratio = map(statistics.median, zip(*figures, strict=True))
                print(f"{name:8}{kind:6}{early:10.0f}{late:14.0f}{growth:12.2f}{ratio:9.1f}")
        for worker in itertools.chain(*workers.values()):
            worker.guard.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
