"""Where the state of sessions is kept."""

from checkrail.stores.base import Store
from checkrail.stores.memory import MAX_SESSIONS, MemoryStore
from checkrail.trace.errors import InputError


def open_store(store: Store | str | None, *, key: bytes, max_sessions: int = MAX_SESSIONS) -> Store:
    if store is None:
        return MemoryStore(max_sessions)
    if not isinstance(store, Store):
        raise InputError("store must be None or a Store")
    return store
