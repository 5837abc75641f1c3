"""State in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, TypeVar

from checkrail.policy.steps import State, StoreError
from checkrail.stores.base import NESTED, Store, StoreFull

T = TypeVar("T")

MAX_SESSIONS = 100_000


@dataclass(slots=True)
class _SessionState(State):
    last_used: float = 0.0


class MemoryStore(Store):
    """Never evicts, since that would reset a session's limits: when full, it refuses new ones."""

    blocking = False

    def __init__(self, max_sessions: int = MAX_SESSIONS) -> None:
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[str, _SessionState] = OrderedDict()
        self._shared: dict[str, Any] = {}
        self._is_working = False
        # Re-entrant, so that a custom rule or a dropped generator that comes back in can't hang.
        self._lock = threading.RLock()
        super().__init__()

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        super().after_fork(in_child)
        self._lock.release()

    def transact(self, session_id: str, now: float, work: Callable[[State], T]) -> T:
        with self._lock:
            if self._is_working:
                raise StoreError(NESTED)
            state = self._sessions.get(session_id)
            try:
                self._is_working = True
                if state is None:
                    return self._transact_new(session_id, now, work)
                if abs(now - state.last_used) >= 1:  # idleness is kept to the second
                    state.last_used = now
                    self._sessions.move_to_end(session_id)
                result = work(state)
            finally:
                self._is_working = False
            if not state.session:
                self._sessions.pop(session_id, None)
            return result

    def _transact_new(self, session_id: str, now: float, work: Callable[[State], T]) -> T:
        state = _SessionState({}, self._shared, now)
        result = work(state)
        if state.session:
            if len(self._sessions) >= self._max_sessions:
                raise StoreFull(
                    f"{self._max_sessions:,} sessions are open, which is max_sessions; "
                    "close those that have ended, or raise the limit"
                )
            self._sessions[session_id] = state
        return result

    def shared_values(self, prefix: str) -> list[Any]:
        with self._lock:
            return [value for key, value in self._shared.copy().items() if key.startswith(prefix)]

    def idle_sessions(self, before: float, limit: int) -> list[str]:
        with self._lock:
            idle = takewhile(lambda item: item[1].last_used < before, self._sessions.items())
            return [session_id for session_id, _ in islice(idle, limit)]
