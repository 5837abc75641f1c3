"""Timing on a noisy machine: many short rounds, interleaved, and the median of their ratios."""

import statistics
import time


def cpu_microseconds(run, calls):
    """CPU time per call of `run(calls)`, in all threads of this process."""
    started = time.process_time()
    run(calls)
    return (time.process_time() - started) / calls * 1e6


class Rounds:
    def __init__(self, contenders, rounds):
        """`contenders` maps a name to `(run, calls per round)`."""
        self.times = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, (run, calls) in contenders.items():
                self.times[name].append(cpu_microseconds(run, calls))
        for times in self.times.values():
            del times[0]  # the warm-up

    def median(self, name):
        return statistics.median(self.times[name])

    def ratio(self, name, to):
        pairs = zip(self.times[name], self.times[to], strict=True)
        return statistics.median(first / second for first, second in pairs)


def report(what, figure, target=None):
    verdict = (
        ""
        if target is None
        else f"  target {target:g}: " + ("met" if figure <= target else "MISSED")
    )
    print(f"{what:<62}{figure:>10.2f}{verdict}", flush=True)
