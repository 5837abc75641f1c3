"""Saying what to install when a framework is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this adapter needs the checkrail[{extra}] extra ({error}); "
            f'in a clone of checkrail, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
