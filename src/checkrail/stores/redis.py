"""State in Redis or Valkey, for many machines.

A step runs in this process, on the rows as it last saw them. One script then checks that every row
it read is still as it was read, and if so applies its changes. If not, the script answers with the
rows as they are, and the step runs again. So a step takes one round trip unless another competes.
"""

import hashlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from checkrail.policy.steps import State, StoreError
from checkrail.stores.base import NESTED, Unconfirmed, WrongStore
from checkrail.stores.durable import ABSENT, Draft, DurableStore, decode, to_bytes, to_text
from checkrail.stores.row_cache import RowCache
from checkrail.trace.errors import InputError
from checkrail.trace.logs import log

T = TypeVar("T")
# A hash, and a field of it.
Place = tuple[bytes, str]

_LABEL = b"checkrail:label"
_SESSIONS = b"checkrail:sessions"
_SESSION = b"checkrail:session:"
# One hash for each first part of a key, so that listing requests does not read every limit.
_SHARED = b"checkrail:shared:"
_LOCKS = 256
_MAX_CONTESTED = 1000

# KEYS: the label, the index of sessions, the session's hash, then shared hashes.
# ARGV: label, session id, time, whether to clear the session, how many rows were read; then the
# number in KEYS, field and value of each row read, and of each row to write.
_COMMIT = b"""
local label = redis.call('GET', KEYS[1])
if label and label ~= ARGV[1] then return label end
local writes, rows, stale = 6 + 3 * ARGV[5], {}, false
for i = 6, writes - 1, 3 do
  local row = redis.call('HGET', KEYS[tonumber(ARGV[i])], ARGV[i + 1]) or ''
  rows[#rows + 1] = row
  stale = stale or row ~= ARGV[i + 2]
end
if stale then return rows end
if not label then redis.call('SET', KEYS[1], ARGV[1]) end
if ARGV[4] == '1' then redis.call('UNLINK', KEYS[3]) end
for i = writes, #ARGV, 3 do
  local hash = KEYS[tonumber(ARGV[i])]
  if ARGV[i + 2] == '' then redis.call('HDEL', hash, ARGV[i + 1])
  else redis.call('HSET', hash, ARGV[i + 1], ARGV[i + 2]) end
end
if redis.call('EXISTS', KEYS[3]) == 1 then redis.call('ZADD', KEYS[2], ARGV[3], ARGV[2])
elseif redis.call('ZSCORE', KEYS[2], ARGV[2]) then redis.call('ZREM', KEYS[2], ARGV[2]) end
return 1
"""
_COMMIT_SHA = hashlib.sha1(_COMMIT, usedforsecurity=False).hexdigest()


class _Attempt:
    """One run of a step: what it read, and what it would write."""

    def __init__(self, session_id: str, read: Callable[[Place], bytes]) -> None:
        self.session_id = to_bytes(session_id)
        self.hash = _SESSION + self.session_id
        self.seen: dict[Place, bytes] = {}
        self._read = read
        # Stays true if a read fails.
        self.is_reading = False
        self.session = Draft(lambda key: self._see((self.hash, key)))
        self.shared = Draft(lambda key: self._see((_shared_hash(key), key)))

    def _see(self, place: Place) -> bytes:
        self.is_reading = True
        row = self.seen[place] = self._read(place)
        self.is_reading = False
        return row

    def discard_changes(self) -> None:
        self.session.changed, self.shared.changed, self.session.is_cleared = {}, {}, False

    def arguments(self, label: bytes, now: float) -> list[Any]:
        written = [((self.hash, key), row) for key, row in self.session.changed.items()]
        written += [((_shared_hash(key), key), row) for key, row in self.shared.changed.items()]
        keys = {_LABEL: 1, _SESSIONS: 2, self.hash: 3}
        values = [label, self.session_id, now, int(self.session.is_cleared), len(self.seen)]
        for (name, key), row in (*self.seen.items(), *written):
            values += (keys.setdefault(name, len(keys) + 1), to_bytes(key), row)
        return [len(keys), *keys, *values]


class RedisStore(DurableStore):
    def __init__(self, url: str, *, key: bytes, timeout: float, create: bool) -> None:
        try:
            options: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
            # Sent twice, a commit would find its own changes, and its step would run again.
            self._options: dict[str, Any] = options | {
                "retry": Retry(NoBackoff(), 0),
                "socket_timeout": timeout,
                "socket_connect_timeout": timeout,
                "socket_keepalive": True,
                "decode_responses": False,
                "protocol": 2,
                "max_connections": 2**31,
            }
            if "path" in options:
                del self._options["socket_keepalive"]
            self._reset()
            self._pool.connection_class(**self._pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError):  # its message may quote the password
            raise InputError(
                "the store's URL has a port or an option that redis-py does not accept; "
                "expected redis://[user:password@]host:port/db"
            ) from None
        place = options.get("path") or "{host}:{port}".format_map(
            {"host": "localhost", "port": 6379} | options
        )
        super().__init__(f"Redis at {place}, database {options.get('db', 0)}", key, timeout, create)

    def _reset(self) -> None:
        self._pool = redis.ConnectionPool(**self._options)
        self._cache = RowCache(_SHARED)
        # This process's threads take turns, so that only processes conflict.
        self._session_locks = [threading.RLock() for _ in range(_LOCKS)]
        self._row_locks = [threading.RLock() for _ in range(_LOCKS)]
        self._contested: set[str] = set()
        self._thread = threading.local()

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        if in_child:
            self._reset()

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def check(self) -> None:
        if not self._create and not self._send("EXISTS", _LABEL):
            raise WrongStore(f"{self.name} holds no checkrail store; check the URL")
        self.transact("", 0, lambda state: None)
        try:
            may_evict = b"maxmemory_policy:allkeys" in self._send("INFO", "memory")
        except StoreError:  # some hosts forbid INFO
            return
        if may_evict:
            log.warning("Redis may evict limits; set maxmemory-policy noeviction", store=self.name)

    def transact(self, session_id: str, now: float, work: Callable[[State], T]) -> T:
        if getattr(self._thread, "is_working", False):
            raise StoreError(NESTED)
        lock = self._session_locks[hash(session_id) % _LOCKS]
        deadline = self._take(lock)
        try:
            self._thread.is_working = True
            return self._step(session_id, now, work, deadline)
        finally:
            self._thread.is_working = False
            lock.release()

    def _step(self, session_id: str, now: float, work: Callable[[State], T], deadline: float) -> T:
        known: dict[Place, bytes] = {}
        conflicts = 0
        turn = None
        try:
            while time.monotonic() < deadline:
                attempt = _Attempt(session_id, partial(self._read, known, conflicts and deadline))
                try:
                    result = work(State(attempt.session, attempt.shared))
                except Exception:
                    # Rows that were guessed may be all that is wrong.
                    attempt.discard_changes()
                    if attempt.is_reading or self._commit(attempt, now, known):
                        raise
                else:
                    if turn is None and (wanted := self._turn_for(attempt)):
                        self._take(wanted)
                        turn, known = wanted, {}
                        continue  # on the rows as the thread before left them
                    if self._commit(attempt, now, known):
                        return result
                conflicts += 1
            raise StoreError(self._too_slow())
        finally:
            if turn:
                turn.release()

    def _turn_for(self, attempt: _Attempt) -> "threading.RLock | None":
        """The lock of a shared row that steps have fought over, such as a global limit's."""
        contested = [key for key in attempt.shared.changed if key in self._contested]
        return self._row_locks[hash(min(contested)) % _LOCKS] if contested else None

    def _read(self, known: dict[Place, bytes], deadline: float, place: Place) -> bytes:
        """On the first attempt, which has no deadline, a row not seen before is taken as absent."""
        row = known.get(place)
        if row is None:
            row = self._cache.get(*place)
        if row is None and deadline:
            if time.monotonic() > deadline:
                raise StoreError(self._too_slow())
            row = known[place] = self._send("HGET", place[0], to_bytes(place[1])) or ABSENT
            self._cache.update(place[0], {place[1]: row})
        return row or ABSENT

    def _commit(self, attempt: _Attempt, now: float, known: dict[Place, bytes]) -> bool:
        """Apply an attempt, or else add to `known` what its rows really are."""
        arguments = attempt.arguments(self._label, now)
        try:
            answer = self._send("EVALSHA", _COMMIT_SHA, *arguments, lost=Unconfirmed)
        except redis.exceptions.NoScriptError:
            answer = self._send("EVAL", _COMMIT, *arguments, lost=Unconfirmed)
        if isinstance(answer, bytes):
            self._check_label(answer)
            raise WrongStore(f"{self.name} has a label that this version did not write")
        if isinstance(answer, list):
            self._learn(attempt, dict(zip(attempt.seen, answer, strict=True)), known)
            return False
        session = attempt.session
        self._cache.update(attempt.hash, session.changed, clear=session.is_cleared)
        for key, row in attempt.shared.changed.items():
            self._cache.update(_shared_hash(key), {key: row})
        return True

    def _learn(
        self, attempt: _Attempt, rows: dict[Place, bytes], known: dict[Place, bytes]
    ) -> None:
        known |= rows
        if len(self._contested) > _MAX_CONTESTED:
            self._contested = set()
        for (name, key), row in rows.items():
            self._cache.update(name, {key: row})
            if name != attempt.hash and row != attempt.seen[name, key]:
                self._contested.add(key)

    def shared_values(self, prefix: str) -> list[Any]:
        return [decode(row) for row in self._send("HVALS", _shared_hash(prefix))]

    def idle_sessions(self, before: float, limit: int) -> list[str]:
        found = self._send("ZRANGEBYSCORE", _SESSIONS, "-inf", f"({before!r}", "LIMIT", 0, limit)
        return [to_text(session_id) for session_id in found]

    def _send(self, *command: Any, lost: type[StoreError] = StoreError) -> Any:
        """One round trip. Raises `lost` if the command may have arrived and its answer did not."""
        pool, fault = self._pool, StoreError
        try:
            connection: Any = pool.get_connection()
            try:
                fault = lost
                connection.send_command(*command)
                return connection.read_response()
            except redis.ResponseError:
                fault = StoreError
                raise
            except BaseException:  # its answer must not be taken for the next command's
                connection.disconnect()
                raise
            finally:
                pool.release(connection)
        except redis.exceptions.NoScriptError:
            raise
        except redis.exceptions.ReadOnlyError:  # after a failover, the name leads elsewhere
            self.close()
            raise StoreError(f"{self.name} is a read-only replica") from None
        except redis.AuthenticationError:
            raise WrongStore(f"{self.name} wants a user or password that the URL lacks") from None
        except redis.TimeoutError:
            raise fault(self._time_out()) from None
        except (redis.RedisError, OSError) as error:
            # An unknown command is quoted with its arguments, which may be a password.
            raise fault(f"{self.name}: {str(error).partition(', with args')[0]}") from None


def _shared_hash(key: str) -> bytes:
    return _SHARED + to_bytes(key[: key.find("/") + 1])
