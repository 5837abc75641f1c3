"""The rows that this process last saw in a remote store. They are guesses, checked at commit."""

import threading
from collections.abc import Mapping

from cachetools import LRUCache

SESSION_BYTES = 256 << 10
SHARED_BYTES = 4 << 20
TOTAL_BYTES = 16 << 20
# About what Python needs for an entry, beside the row itself.
_OVERHEAD = 300


class RowCache:
    """Bounded for each table, so that one long session can't push all the others out."""

    def __init__(self, shared_prefix: bytes) -> None:
        self._shared_prefix = shared_prefix
        self._lock = threading.RLock()
        self._tables: LRUCache[bytes, LRUCache[str, bytes]] = LRUCache(
            TOTAL_BYTES, lambda rows: rows.currsize + _OVERHEAD
        )

    def get(self, table: bytes, key: str) -> bytes | None:
        with self._lock:
            rows = self._tables.get(table)
            return rows.get(key) if rows else None

    def update(self, table: bytes, changes: Mapping[str, bytes], *, clear: bool = False) -> None:
        """An empty row is one that does not exist."""
        with self._lock:
            rows = self._tables.pop(table, None)
            if rows is None or clear:
                most = SHARED_BYTES if table.startswith(self._shared_prefix) else SESSION_BYTES
                rows = LRUCache(most, lambda row: len(row) + _OVERHEAD)
            for key, row in changes.items():
                if row and len(row) < SESSION_BYTES // 2:
                    rows[key] = row
                else:
                    rows.pop(key, None)
            if rows:
                self._tables[table] = rows
