"""Find trace files, and read their lines however they were last saved."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from checkrail.trace.errors import InputError

MAX_LINE_BYTES = 256 << 20

AnyPath = str | os.PathLike[str]


def trace_files(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """Return the files given, and the *.jsonl and *.jsonl.gz under each folder, once each."""
    files: dict[Path, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        found = sorted(filter(_is_trace_file, path.rglob("*"))) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path}: the folder has no trace files (*.jsonl or *.jsonl.gz)")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _is_trace_file(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((".jsonl", ".jsonl.gz")) and not name.startswith(".") and path.is_file()


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_lines(path: Path) -> Iterator[bytes]:
    """Yield each line as it is stored, with its ending."""
    try:
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    raise InputError(f"{path}: a line is longer than {MAX_LINE_BYTES >> 20} MB")
                if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    raise InputError(f"{path}: the file is UTF-16; save it as UTF-8")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def content(line: bytes) -> bytes:
    """Return a line without its ending, or the byte-order mark that an editor put before it."""
    return line.removeprefix(codecs.BOM_UTF8).strip()
