"""Our own log lines, handed to the standard logger "checkrail". Pass only redacted values."""

from typing import Any


class _Log:
    def warning(self, event: str, **fields: Any) -> None:
        self._say("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self._say("error", event, fields)

    def _say(self, level: str, event: str, fields: dict[str, Any]) -> None:
        from checkrail.trace.loggers import messages

        getattr(messages, level)(event, **fields)


log = _Log()
