"""pass^k, confidence intervals and spreads."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import ceil, comb, hypot, sqrt
from statistics import NormalDist, fmean, median
from typing import Any, NamedTuple

from checkrail.grading.results import Tally
from checkrail.policy.gates import MAX_K

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A share over many runs, with its 95% interval. All three are None without data."""

    tally: Tally
    value: float | None = None
    low: float | None = None
    high: float | None = None


def pass_k(tasks: Iterable[tuple[int, int]]) -> dict[str, float]:
    """The chance that k trials of a task all succeed, from each task's trials and successes.

    k goes as far as every task has trials for, so that each figure is about the same tasks.
    """
    counts = Counter(task for task in tasks if task[0])
    most = min(min((trials for trials, _ in counts), default=0), MAX_K)
    return {
        str(k): sum(
            times * comb(right, k) / comb(trials, k) for (trials, right), times in counts.items()
        )
        / counts.total()
        for k in range(1, most + 1)
    }


def estimate(runs: Mapping[Tally, int]) -> Estimate:
    """Add up the runs' tallies, each given with how many runs have it.

    The interval is Wilson's. The calls of one run tend to go the same way, so it counts them as
    the number of independent ones that would give the variance seen between runs.
    """
    total = Tally(*(sum(each[at] * times for each, times in runs.items()) for at in range(3)))
    if not total.of:
        return Estimate(total)
    share = total.n / total.of
    spread = sum((each.n - share * each.of) ** 2 * times for each, times in runs.items())
    size: float = sum(times for each, times in runs.items() if each.of)
    if size > 1 and spread > 1e-9:
        size = min(total.of, share * (1 - share) * total.of**2 / spread)
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Estimate(
        total, share, max(min(centre - half, share), 0), min(max(centre + half, share), 1)
    )


def difference(new: Estimate, old: Estimate) -> tuple[float, float, float] | None:
    """new - old, with Newcombe's 95% interval."""
    if new.value is None or old.value is None:
        return None
    assert new.low is not None and new.high is not None
    assert old.low is not None and old.high is not None
    change = new.value - old.value
    down = hypot(new.value - new.low, old.high - old.value)
    return change, change - down, change + hypot(new.high - new.value, old.value - old.low)


def spread_of(values: Iterable[float | None]) -> dict[str, Any]:
    known = sorted(value for value in values if value is not None)
    if not known:
        return dict.fromkeys(("median", "mean", "p95", "max")) | {"runs": 0}
    p95 = known[ceil(0.95 * len(known)) - 1]
    return {
        "median": median(known),
        "mean": fmean(known),
        "p95": p95,
        "max": known[-1],
        "runs": len(known),
    }
