"""State in a SQLite file, for the processes of one machine."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from checkrail.policy.steps import State, StoreError
from checkrail.stores.base import NESTED, REQUEST, WrongStore
from checkrail.stores.durable import (
    ABSENT,
    STORE_FORMAT,
    Draft,
    DurableStore,
    decode,
    to_bytes,
    to_text,
)

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"ckrl")
_SCHEMA = (
    "CREATE TABLE label (value BLOB NOT NULL)",
    "CREATE TABLE sessions (id BLOB PRIMARY KEY, used REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX sessions_by_use ON sessions (used)",
    "CREATE TABLE rows (owner BLOB, key BLOB, value BLOB NOT NULL, PRIMARY KEY (owner, key))"
    " WITHOUT ROWID",
    "PRAGMA application_id = " + str(_APPLICATION_ID),
    "PRAGMA user_version = " + str(STORE_FORMAT),
)
# The owner of the shared table's rows. No session id is spelt so in UTF-8.
_SHARED = b"\xff"
# SQLite leaves stale copies of a row's first kilobyte behind when it rebalances pages, even with
# secure_delete. Leading blanks push all that matters into overflow pages, which it does zero.
_PADDING = b" " * 1024
_SCRUB_WAIT = 0.1
_SCRUB_RETRY = 1.0


class SqliteStore(DurableStore):
    """One connection a process. Each step is a transaction that holds the file's write lock."""

    def __init__(self, path: Path, *, key: bytes, timeout: float, fsync: bool, create: bool):
        self._path = str(path)
        self._fsync = fsync
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._lock = threading.RLock()
        self._is_working = False
        # When to empty the write-ahead log next, while it holds a removed request.
        self._scrub_at: float | None = None
        super().__init__(self._path, key, timeout, create)

    def __del__(self) -> None:
        self.close()

    def check(self) -> None:
        self._use(lambda db: None)

    def transact(self, session_id: str, now: float, work: Callable[[State], T]) -> T:
        return self._use(partial(self._step, to_bytes(session_id), now, work))

    def shared_values(self, prefix: str) -> list[Any]:
        query = "SELECT value FROM rows WHERE owner = ? AND key >= ? AND key < ?"
        bounds = (_SHARED, to_bytes(prefix), to_bytes(prefix) + b"\xff")
        return [decode(row) for (row,) in self._use(lambda db: list(db.execute(query, bounds)))]

    def idle_sessions(self, before: float, limit: int) -> list[str]:
        query = "SELECT id FROM sessions WHERE used < ? ORDER BY used LIMIT ?"
        found = self._use(lambda db: list(db.execute(query, (before, limit))))
        return [to_text(session_id) for (session_id,) in found]

    def close(self) -> None:
        with self._lock:
            if not self._is_working:
                self._disconnect()

    def before_fork(self) -> None:
        # A child that inherits a connection believes that it has the parent's locks.
        self._lock.acquire()
        self.close()

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        self._lock.release()

    def _use(self, action: Callable[[sqlite3.Connection], T]) -> T:
        deadline = self._take(self._lock)
        try:
            if self._is_working:
                raise StoreError(NESTED)
            try:
                self._is_working = True
                db = self._db if self._db and self._is_in_place() else self._connect(deadline)
                result = action(db)
                if self._scrub_at is not None and time.monotonic() >= self._scrub_at:
                    self._scrub(db)
                return result
            except (sqlite3.Error, OSError) as error:
                raise self._explain(error) from None
            finally:
                self._is_working = False
        finally:
            self._lock.release()

    def _step(
        self, owner: bytes, now: float, work: Callable[[State], T], db: sqlite3.Connection
    ) -> T:
        session, shared = (
            Draft(partial(self._read, db, owner)),
            Draft(partial(self._read, db, _SHARED)),
        )
        with db:  # commits, or rolls back
            db.execute("BEGIN IMMEDIATE")
            result = work(State(session, shared))
            for key, row in shared.changed.items():
                if key.startswith(REQUEST) and row:
                    shared.changed[key] = _PADDING + row
                elif key.startswith(REQUEST):
                    self._scrub_at = 0.0
            _write(db, _SHARED, shared)
            _write(db, owner, session)
            _note_use(db, owner, session, now)
        return result

    def _read(self, db: sqlite3.Connection, owner: bytes, key: str) -> bytes:
        query = "SELECT value FROM rows WHERE owner = ? AND key = ?"
        try:
            found = db.execute(query, (owner, to_bytes(key))).fetchone()
        except sqlite3.Error as error:  # as a StoreError, so that no rule is blamed for it
            raise self._explain(error) from None
        return found[0] if found else ABSENT

    def _scrub(self, db: sqlite3.Connection) -> None:
        """Empty the write-ahead log. The step before is committed, so this must not raise."""
        self._scrub_at = time.monotonic() + _SCRUB_RETRY
        with suppress(sqlite3.Error):
            _wait_at_most(db, _SCRUB_WAIT)
            try:
                if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    self._scrub_at = None
            finally:
                _wait_at_most(db, self._timeout)

    def _is_in_place(self) -> bool:
        """A deleted file would go on serving this process alone, apart from all others."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except FileNotFoundError:
            return False

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def _connect(self, deadline: float) -> sqlite3.Connection:
        self._disconnect()
        path = Path(self._path)
        if self._create and not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
        if not path.is_file():
            problem = "is not a file" if path.exists() else "does not exist"
            raise WrongStore(f"{path} {problem}; after sqlite:/// comes the path of the store")
        self._inode = path.stat().st_ino
        db = sqlite3.connect(
            path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        try:
            self._prepare(db, deadline)
        except BaseException:
            db.close()
            raise
        self._db = db
        return db

    def _prepare(self, db: sqlite3.Connection, deadline: float) -> None:
        if self._create and _is_blank(db):
            _switch_to_wal(db, deadline)
            with db:
                db.execute("BEGIN IMMEDIATE")
                if _is_blank(db):  # no other process was quicker
                    for statement in _SCHEMA:
                        db.execute(statement)
                    db.execute("INSERT INTO label VALUES (?)", (self._label,))
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise WrongStore(f"{self.name} is not a checkrail store; give it a file of its own")
        self._check_format(db.execute("PRAGMA user_version").fetchone()[0])
        self._check_label(db.execute("SELECT value FROM label").fetchone()[0])
        _switch_to_wal(db, deadline)  # a restored backup has another journal mode
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")

    def _explain(self, error: Exception) -> StoreError:
        if _is_busy(error):
            return StoreError(self._time_out())
        is_lasting = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        if is_lasting or _code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN):
            return WrongStore(f"{self.name} can't be opened as a store: {error}")
        return StoreError(f"{self.name}: {error}")


def _write(db: sqlite3.Connection, owner: bytes, draft: Draft) -> None:
    if draft.is_cleared:
        db.execute("DELETE FROM rows WHERE owner = ?", (owner,))
    for key, row in draft.changed.items():
        if row:
            db.execute("REPLACE INTO rows VALUES (?, ?, ?)", (owner, to_bytes(key), row))
        else:
            db.execute("DELETE FROM rows WHERE owner = ? AND key = ?", (owner, to_bytes(key)))


def _note_use(db: sqlite3.Connection, owner: bytes, session: Draft, now: float) -> None:
    # To the second only, which spares most steps two pages of writing.
    if any(session.changed.values()):
        db.execute(
            "INSERT INTO sessions VALUES (?1, ?2) ON CONFLICT (id) "
            "DO UPDATE SET used = ?2 WHERE used < ?2 - 1",
            (owner, now),
        )
    elif db.execute("SELECT 1 FROM rows WHERE owner = ? LIMIT 1", (owner,)).fetchone():
        db.execute("UPDATE sessions SET used = ?2 WHERE id = ?1 AND used < ?2 - 1", (owner, now))
    else:
        db.execute("DELETE FROM sessions WHERE id = ?", (owner,))


def _is_blank(db: sqlite3.Connection) -> bool:
    return not db.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall()


def _switch_to_wal(db: sqlite3.Connection, deadline: float) -> None:
    """Unlike other statements, this one fails at once if another process is making it too."""
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.Error as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _wait_at_most(db: sqlite3.Connection, seconds: float) -> None:
    db.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}").fetchall()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: Exception) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY
