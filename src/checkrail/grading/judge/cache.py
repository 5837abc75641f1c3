"""Verdicts already paid for, one private file each."""

import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Any

from checkrail.trace.canonical import dump_json, parse_json
from checkrail.trace.logs import log


class Cache:
    """A fault here costs a request, never a verdict."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, key: Any) -> Path:
        return self._folder / f"{sha256(dump_json(key)).hexdigest()}.verdict"

    def get(self, key: Any) -> Any:
        try:
            return parse_json(self._path(key).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, key: Any, verdict: dict[str, Any]) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                draft.write(dump_json(verdict))
            Path(draft.name).replace(self._path(key))
        except OSError as error:
            log.warning("a verdict could not be cached", error=str(error))
