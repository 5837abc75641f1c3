"""Our own log lines, handed to the standard logger "checkrail". Pass only redacted values."""

import logging

import structlog
from structlog.typing import EventDict, WrappedLogger


def _render(_: WrappedLogger, __: str, event: EventDict) -> str:
    return " ".join([event.pop("event"), *(f"{key}={value!r}" for key, value in event.items())])


# Built directly, so that the host's structlog.configure() has no say in it.
log = structlog.stdlib.BoundLogger(logging.getLogger("checkrail"), [_render], {})
