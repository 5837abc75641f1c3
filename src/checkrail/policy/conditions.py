"""Conditions: data in a policy, parsed into a tree that is evaluated and never executed."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from checkrail.policy.errors import PolicyError, suggest
from checkrail.policy.operators import OPERATORS, ORDERINGS, Comparer
from checkrail.policy.paths import Path, Scope
from checkrail.policy.patterns import Pattern
from checkrail.policy.scalars import as_number, as_time
from checkrail.policy.truth import UNDECIDED, Truth, all_of, any_of, negate
from checkrail.trace.tokens import KINDS
from checkrail.trace.values import untag


@dataclass(frozen=True, slots=True)
class Comparison:
    path: Path
    operator: str
    operand: Any
    of_length: bool = False

    def evaluate(self, scope: Scope, comparer: Comparer) -> Truth:
        value = self.path.read(scope)
        if self.of_length:
            value = comparer.length(value)
        operand = self.operand.read(scope) if type(self.operand) is Path else self.operand
        return OPERATORS[self.operator](comparer, value, operand)

    def comparisons(self) -> Iterator["Comparison"]:
        yield self

    def __str__(self) -> str:
        subject = self.path.text.removeprefix("raw_") + (" len" if self.of_length else "")
        operand = self.operand.text if type(self.operand) is Path else repr(self.operand)
        return f"{subject} {self.operator} {operand}"


@dataclass(frozen=True, slots=True)
class Combination:
    word: str
    parts: tuple["Condition", ...]

    def evaluate(self, scope: Scope, comparer: Comparer) -> Truth:
        truths = (part.evaluate(scope, comparer) for part in self.parts)
        if self.word == "any":
            return any_of(truths)
        return all_of(truths) if self.word == "all" else negate(all_of(truths))

    def comparisons(self) -> Iterator[Comparison]:
        for part in self.parts:
            yield from part.comparisons()

    def __str__(self) -> str:
        inner = (" or " if self.word == "any" else " and ").join(map(str, self.parts))
        return f"not ({inner})" if self.word == "not" else f"({inner})"


Condition = Comparison | Combination


def paths_in(condition: Condition | None) -> list[Path]:
    comparisons = condition.comparisons() if condition else ()
    sides = (side for each in comparisons for side in (each.path, each.operand))
    return list(dict.fromkeys(side for side in sides if type(side) is Path))


def why_undecided(condition: Condition, scope: Scope, comparer: Comparer) -> str:
    stuck = next(c for c in condition.comparisons() if c.evaluate(scope, comparer) & UNDECIDED)
    return f"`{stuck}` can't be decided: a value is missing or of the wrong type"


def parse_condition(data: Any, roots: Collection[str]) -> Condition:
    if not isinstance(data, dict) or not data:
        raise PolicyError("expected a condition, such as {args.amount: {gt: 50}}")
    parts: list[Condition] = []
    for key, value in data.items():
        with located(key):
            if key == "not":
                parts.append(Combination(key, (parse_condition(value, roots),)))
            elif key in ("any", "all"):
                parts.append(Combination(key, tuple(_parse_each(value, roots))))
            elif "." not in key and key not in roots:
                valid = [
                    *roots,
                    "any",
                    "all",
                    "not",
                    *(f"args.{key}" for r in roots if r == "args"),
                ]
                raise PolicyError(f"{key!r} is not a path; {suggest(key, valid)}")
            else:
                parts.extend(_parse_comparisons(Path.parse(key, roots), value, roots))
    return parts[0] if len(parts) == 1 else Combination("all", tuple(parts))


@contextmanager
def located(*keys: str | int) -> Iterator[None]:
    """Add these keys to the location of an error raised inside."""
    try:
        yield
    except PolicyError as error:
        raise error.under(*keys) from None


def _parse_each(items: Any, roots: Collection[str]) -> Iterator[Condition]:
    if not isinstance(items, list) or not items:
        raise PolicyError("expected a list of conditions")
    for index, item in enumerate(items):
        with located(index):
            yield parse_condition(item, roots)


def _parse_comparisons(
    path: Path, tests: Any, roots: Collection[str], of_length: bool = False
) -> Iterator[Comparison]:
    if not isinstance(tests, dict) or tests.keys() == {"ref"} or not isinstance(untag(tests), dict):
        tests = {"eq": tests}
    if not tests:
        raise PolicyError("expected a value, or an operator such as {gt: 50}")
    valid = ["eq", "ne", "in", "not_in", *ORDERINGS] if of_length else [*OPERATORS, "len"]
    for operator, operand in tests.items():
        if operator not in valid:
            raise PolicyError(f"unknown operator; {suggest(operator, valid)}", (operator,))
        with located(operator):
            if operator == "len":
                yield from _parse_comparisons(path, operand, roots, of_length=True)
            else:
                subject = path.as_text() if operator == "matches" else path
                yield Comparison(subject, operator, _operand(operator, operand, roots), of_length)


def _operand(operator: str, operand: Any, roots: Collection[str]) -> Any:
    if operator == "matches":
        if not isinstance(operand, str):
            raise PolicyError("expected a regular expression as text")
        return Pattern(operand)
    if operator == "exists":
        if not isinstance(operand, bool):
            raise PolicyError("expected true or false")
        return operand
    if operator == "has":
        kinds = operand if isinstance(operand, list) and operand else [operand]
        for kind in kinds:
            if not isinstance(kind, str) or kind not in KINDS:
                raise PolicyError(f"unknown kind of value {kind!r}; {suggest(kind, KINDS)}")
        return kinds
    if isinstance(operand, dict):
        operand = untag(operand)
    if isinstance(operand, dict) and len(operand) == 1:
        ((key, target),) = operand.items()
        if key == "ref":
            return Path.parse(str(target), roots)
        if isinstance(target, str) and target.partition(".")[0] in roots:
            raise PolicyError("unknown key; did you mean 'ref'?", (key,))
    if operator in ORDERINGS and as_number(operand) is None and as_time(operand) is None:
        raise PolicyError(f"expected a number, a date like 2024-05-14 or a ref, not {operand!r}")
    if operator in ("in", "not_in") and not isinstance(operand, list):
        raise PolicyError("expected a list or a ref")
    if isinstance(operand, list) and any(type(item) is dict and "ref" in item for item in operand):
        raise PolicyError("a ref can't stand inside a list; combine comparisons with 'any'")
    return operand
