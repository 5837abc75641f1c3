"""Read our own traces. One trace may be spread over the files of several processes.

Reading takes two steps, so that memory holds one trace at a time and workers can share the job:
`index_traces` notes where each trace's lines are, and `load_trace` reads one.
"""

import json
import re
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from checkrail.trace import chain
from checkrail.trace.canonical import parse_json
from checkrail.trace.errors import InputError
from checkrail.trace.files import AnyPath, content, is_gzip, read_lines, trace_files
from checkrail.trace.logs import log
from checkrail.trace.span import FORMAT_VERSION, Span

_LEADING_ID = re.compile(rb'\{(?:"v":1,)?"trace_id":"([0-9a-f]{32})"')
_PROGRESS = {"started": 0, "unknown": 1}


@dataclass(frozen=True)
class Trace:
    """One session: its spans in the order of admitting, and the file in which it begins."""

    id: str
    spans: list[Span]
    source: str = ""
    incomplete: bool = False  # sampling dropped some steps, or some lines could not be read

    @property
    def root(self) -> Span | None:
        return next((span for span in self.spans if _is_root(span)), None)


class Problem(NamedTuple):
    """A line or file that could not be read. The message names it."""

    message: str
    torn: bool = False  # only a last line cut short, as a crash leaves it


class Source(NamedTuple):
    name: str
    path: Path  # differs from the name for a file that had to be unpacked


class TraceIndex(NamedTuple):
    sources: list[Source]
    # For each trace, four numbers for each run of its lines: source, first line, start, end.
    locations: dict[str, "array[int]"]


OnProblem = Callable[[Problem], None]


def strict(problem: Problem) -> None:
    """Warn of a torn last line, and raise for anything else."""
    if not problem.torn:
        raise InputError(problem.message)
    log.warning(problem.message)


def read_traces(
    paths: AnyPath | Iterable[AnyPath], on_problem: OnProblem = strict
) -> Iterator[Trace]:
    """Yield the traces in files and folders, in order of first appearance."""
    with index_traces(paths, on_problem) as index:
        for trace_id, locations in index.locations.items():
            yield load_trace(index.sources, trace_id, locations, on_problem)


@contextmanager
def index_traces(
    paths: AnyPath | Iterable[AnyPath], on_problem: OnProblem = strict
) -> Iterator[TraceIndex]:
    """Note where each trace's lines are. The index can be pickled, and serves inside the block."""
    index = TraceIndex([], {})
    with tempfile.TemporaryDirectory(prefix="checkrail-") as scratch:
        for path in trace_files(paths):
            # Seeking in gzip starts over from the top each time, and a pipe can't seek at all.
            seekable = path.is_file() and not is_gzip(path)
            plain = path.absolute() if seekable else Path(scratch, str(len(index.sources)))
            index.sources.append(Source(str(path), plain))
            lines = read_lines(path)
            _index_file(index, lines if seekable else _copying(lines, plain), on_problem)
        yield index


def load_trace(
    sources: Sequence[Source],
    trace_id: str,
    locations: Sequence[int],
    on_problem: OnProblem = strict,
) -> Trace:
    spans: dict[str, tuple[int, Span]] = {}
    unreadable = False
    dropped = []
    for source, number, line in _lines_at(sources, locations):
        try:
            span = _span(line)
        except ValueError as error:
            unreadable = True
            on_problem(Problem(f"{sources[source].name}:{number}: {error}"))
            continue
        if span.dropped is not None:
            dropped.append(span.dropped)
        earlier = spans.get(span.span_id)
        if earlier is None or _replaces(span, earlier[1], same_file=earlier[0] == source):
            spans[span.span_id] = (source, span)
    ordered = sorted((span for _, span in spans.values()), key=lambda span: span.seq)
    incomplete = unreadable or any(dropped) or (bool(dropped) and _has_gaps(ordered))
    return Trace(trace_id, ordered, sources[locations[0]].name, incomplete)


def _copying(lines: Iterator[bytes], copy: Path) -> Iterator[bytes]:
    with copy.open("wb") as file:
        for line in lines:
            file.write(line)
            yield line


def _index_file(index: TraceIndex, lines: Iterator[bytes], on_problem: OnProblem) -> None:
    source, name = len(index.sources) - 1, index.sources[-1].name
    end = 0
    for number, line in enumerate(_until_trouble(lines, on_problem), 1):
        start, end = end, end + len(line)
        if line.endswith(b"}\n") and (leading := _LEADING_ID.match(line)):
            trace_id = leading[1].decode()
        elif not content(line):
            continue
        else:
            try:
                trace_id = _record(line)["trace_id"]
            except ValueError as error:
                torn = is_torn(line)
                cause = "the last line was cut short, and is left out" if torn else error
                on_problem(Problem(f"{name}:{number}: {cause}", torn))
                continue
        runs = index.locations.setdefault(trace_id, array("q"))
        if runs and runs[-4] == source and runs[-1] == start:
            runs[-1] = end
        else:
            runs.extend((source, number, start, end))


def _until_trouble(lines: Iterator[bytes], on_problem: OnProblem) -> Iterator[bytes]:
    try:
        yield from lines
    except InputError as error:
        on_problem(Problem(str(error)))


def is_torn(line: bytes) -> bool:
    """Say whether this is what a crash leaves: the start of a line, or zeros, with no ending."""
    text = content(line)
    if line.endswith(b"\n") or not text.startswith((b"{", b"\0")) or chain.split_line(text):
        return False
    try:
        parse_json(text)
    except ValueError:
        return True
    return False


def _lines_at(
    sources: Sequence[Source], locations: Sequence[int]
) -> Iterator[tuple[int, int, bytes]]:
    runs = (locations[at : at + 4] for at in range(0, len(locations), 4))
    for source, its_runs in groupby(runs, key=lambda run: run[0]):
        with sources[source].path.open("rb") as file:
            for _, number, position, end in its_runs:
                file.seek(position)
                while position < end and (line := file.readline(end - position)):
                    yield source, number, line
                    position += len(line)
                    number += 1


def _record(line: bytes) -> dict[str, Any]:
    try:
        record = parse_json(content(line))
    except json.JSONDecodeError as error:
        raise ValueError(f"not a line of JSON: {error.msg} at column {error.colno}") from None
    except UnicodeDecodeError:
        raise ValueError("the line is not UTF-8 text") from None
    version = record.get("v") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"trace format {version} is newer than this checkrail reads ({FORMAT_VERSION}); "
            "upgrade checkrail"
        )
    if not isinstance(record, dict) or not isinstance(record.get("trace_id"), str):
        raise ValueError("not a checkrail span: it has no trace_id")
    return record


def _span(line: bytes) -> Span:
    record = _record(line)
    for field in chain.FIELDS:
        record.pop(field, None)
    try:
        return Span.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _is_root(span: Span) -> bool:
    return span.type == "agent" and span.seq == 0


def _replaces(span: Span, earlier: Span, *, same_file: bool) -> bool:
    """Files have no order among them, so there the line that knows more wins."""
    if _is_root(span):
        if (span.end_seq or 0) != (earlier.end_seq or 0):
            return (span.end_seq or 0) > (earlier.end_seq or 0)
        return span.outcome is not None or earlier.outcome is None
    return same_file or _PROGRESS.get(span.status, 2) >= _PROGRESS.get(earlier.status, 2)


def _has_gaps(spans: list[Span]) -> bool:
    """Say whether a number was given to a step that is not here."""
    numbers = {0, *(number for span in spans for number in (span.seq, span.end_seq or 0))}
    return len(numbers) <= max(numbers)
