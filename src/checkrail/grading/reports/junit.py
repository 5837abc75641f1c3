"""JUnit XML: a test for each gate, each run and each unreadable record."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

from checkrail.grading.report import Report
from checkrail.grading.reports.wording import explain
from checkrail.grading.results import Grade
from checkrail.trace.terminal import printable

_LINES = 50


class _Test(NamedTuple):
    name: str
    # "failure" or "error", with what to say of it; or None, with what to say all the same.
    verdict: str | None
    lines: list[str]


def write_junit(report: Report, path: Path) -> None:
    gates = report.totals.gates
    suites = {
        "gates": [
            _Test(each.gate, None if each.passed else "failure", [each.reason]) for each in gates
        ],
        # Where gates decide, a failed run must not turn the build red by itself.
        "runs": [_run(grade, decides=not gates) for grade in report.traces],
        "input": [_Test(problem[:200], "error", [problem]) for problem in report.problems],
    }
    with path.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n')
        everything = [test for tests in suites.values() for test in tests]
        file.write(f'<testsuites name="checkrail" {_counts(everything)}>\n')
        for name, tests in suites.items():
            if tests:
                file.writelines(_suite(f"checkrail.{name}", tests))
        file.write("</testsuites>\n")


def _run(grade: Grade, decides: bool) -> _Test:
    lines = [explain(each) for each in grade.violations[:_LINES]]
    lines += [f"undecided: {explain(each)}" for each in grade.unknowns[:_LINES]]
    if grade.failure and not grade.violations:
        lines.append(f"wrong outcome: {grade.failure.reason}")
    return _Test(grade.id, "failure" if decides and not grade.passed else None, lines)


def _counts(tests: list[_Test]) -> str:
    verdicts = [test.verdict for test in tests]
    failures, errors = verdicts.count("failure"), verdicts.count("error")
    return f'tests="{len(tests)}" failures="{failures}" errors="{errors}"'


def _suite(suite: str, tests: list[_Test]) -> Iterator[str]:
    yield f'<testsuite name="{suite}" {_counts(tests)}>\n'
    for name, verdict, lines in tests:
        # `printable` also spells out the characters that XML can't hold.
        inner = text = escape("\n".join(map(printable, lines)))
        if verdict:
            inner = f"<{verdict} message={quoteattr(printable(lines[0]))}>{text}</{verdict}>"
        elif text:
            inner = f"<system-out>{text}</system-out>"
        quoted = quoteattr(printable(name))
        yield f'<testcase classname="{suite}" name={quoted}>{inner}</testcase>\n'
    yield "</testsuite>\n"
