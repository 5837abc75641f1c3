"""How far a judge agrees with labels."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from checkrail.grading.judge.rubric import Rubric
from checkrail.grading.judge.verdicts import Verdict
from checkrail.grading.labels import LabelSource, load_labels

_SIDES = {"pass": True, "true": True, "yes": True, "fail": False, "false": False, "no": False}


@dataclass(frozen=True, slots=True)
class Disagreement:
    id: str
    label: int | bool
    score: int
    reason: str
    span_ids: list[str]


@dataclass(frozen=True, slots=True)
class Calibration:
    """`agreement` and `kappa` are over the `compared` traces, and None where they are undefined."""

    compared: int
    agreement: float | None
    kappa: float | None
    disagreements: list[Disagreement]
    # Ids of labelled traces that the judge left unscored, and of labels that name no trace.
    unscored: list[str]
    unmatched: list[str]


def scored_labels(source: LabelSource, rubric: Rubric) -> dict[str, int | bool]:
    """Each label as a score or, if any label is a pass or a fail, as whether it passes."""

    def read_label(label: Any) -> Any:
        word = "" if label is None else str(label).strip().lower()
        value = _SIDES.get(word, rubric.score_of(label))
        if value is None and word:
            scores = ", ".join(map(str, sorted(rubric.scores)))
            raise ValueError(f"expected a label of {scores}, pass or fail, not {word[:40]!r}")
        return value

    labels = load_labels(source, read=read_label).items()
    read: dict[str, int | bool] = {
        id: label.outcome for id, label in labels if label.outcome is not None
    }
    if any(isinstance(value, bool) for value in read.values()):
        return {id: v if isinstance(v, bool) else v >= rubric.passing for id, v in read.items()}
    return read


def calibrate(
    verdicts: Iterable[Verdict], labels: LabelSource, rubric: Rubric | None = None
) -> Calibration:
    """Compare the judge's scores, whatever the rules say, with labels by trace or session id."""
    rubric = Rubric.load(rubric)
    wanted = scored_labels(labels, rubric)
    pairs, disagreements, unscored, seen = [], [], [], set()
    for verdict in verdicts:
        id = verdict.id if verdict.id in wanted else verdict.session_id or ""
        if (label := wanted.get(id)) is None:
            continue
        seen.add(id)
        if (score := verdict.score) is None:
            unscored.append(verdict.id)
            continue
        pairs.append((label, score >= rubric.passing if isinstance(label, bool) else score))
        if pairs[-1][1] != label:
            disagreements.append(
                Disagreement(verdict.id, label, score, verdict.reason, verdict.span_ids)
            )
    count, agreed = len(pairs), len(pairs) - len(disagreements)
    given, judged = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
    by_chance = sum(given[value] * judged[value] for value in given)
    room = count * count - by_chance
    return Calibration(
        compared=count,
        agreement=agreed / count if count else None,
        kappa=(agreed * count - by_chance) / room if room else None,
        disagreements=disagreements,
        unscored=unscored,
        unmatched=[id for id in wanted if id not in seen],
    )
