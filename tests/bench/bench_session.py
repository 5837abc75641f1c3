"""How a call's cost and a guard's memory change as sessions grow and multiply."""

import gc
import os
import tempfile
import tracemalloc
from pathlib import Path

from paired import Rounds, report
from workload import Agent


def cost_late_against_early(folder):
    """Calls 100 to 200 of new sessions, each paired with 100 calls past the 100,000th of one."""
    agent = Agent(folder)
    late = agent.runner(agent.open("long"))
    late(100_000)
    young = [agent.runner(agent.open(f"young-{n}")) for n in range(201)]
    for run in young:
        run(100)
    rounds = Rounds({"early": (lambda calls: young.pop()(calls), 100), "late": (late, 100)}, 200)
    report("the 100,000th call of a session / the 100th", rounds.ratio("late", "early"), 1.2)


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def memory_over_closed_sessions(folder):
    agent = Agent(folder)

    def run(sessions):
        for number in sessions:
            session = agent.open(f"s{number}")
            agent.runner(session)(96)  # `open` made four
            session.close()
        gc.collect()
        return resident_megabytes()

    before = run(range(1000))
    after = run(range(1000, 11_000))
    report("MB gained over a million calls in 10,000 closed sessions", after - before, 1)


def memory_of_an_idle_session(folder):
    agent = Agent(folder)
    agent.open("warm-up")
    tracemalloc.start()
    for number in range(1000):
        agent.runner(agent.open(f"s{number}"))(6)
    gc.collect()
    report(
        "KB of an idle open session after ten calls", tracemalloc.get_traced_memory()[0] / 1e6, 10
    )
    tracemalloc.stop()


if __name__ == "__main__":
    os.environ["CHECKRAIL_KEY"] = "a key for benchmarks"
    # Resident memory first, before the others leave freed pages that would hide any growth.
    for measure in (
        memory_over_closed_sessions,
        memory_of_an_idle_session,
        cost_late_against_early,
    ):
        with tempfile.TemporaryDirectory() as scratch:
            measure(scratch)
