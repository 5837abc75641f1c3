"""Where the state of sessions is kept."""

from checkrail.policy.steps import StoreError
from checkrail.stores.base import Store, WrongStore
from checkrail.stores.memory import MAX_SESSIONS, MemoryStore
from checkrail.stores.urls import store_at
from checkrail.trace.errors import InputError
from checkrail.trace.logs import log


def open_store(
    store: Store | str | None, *, key: bytes, max_sessions: int = MAX_SESSIONS, create: bool = True
) -> Store:
    """A worker may start while its store is down. Without `create`, the store must be there."""
    if store is None:
        return MemoryStore(max_sessions)
    if isinstance(store, Store):
        return store
    if not isinstance(store, str):
        raise InputError(
            f"store must be a URL such as sqlite:///state.db, not {type(store).__name__}"
        )
    opened = store_at(store, key, create)
    try:
        opened.check()
    except StoreError as error:
        if isinstance(error, WrongStore) or not create:
            raise
        log.warning("calls are refused until the store can be used", error=str(error))
    return opened
