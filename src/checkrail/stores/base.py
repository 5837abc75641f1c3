"""What a store provides: tables of JSON values, and one atomic step over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from checkrail.policy.steps import State, StoreError

T = TypeVar("T")


class StoreFull(StoreError):
    """There is no room for another session."""


class Store(ABC):
    """Keeps the state of sessions. It knows nothing of rules, and raises StoreError on a fault."""

    # Whether its methods wait on I/O, so that async callers must use a thread.
    blocking = True

    @cached_property
    def executor(self) -> ThreadPoolExecutor:
        """Those threads. The event loop's own may all be busy with tools that wait for us."""
        return ThreadPoolExecutor(32, thread_name_prefix="checkrail-store")

    @abstractmethod
    def transact(self, session_id: str, now: float, work: Callable[[State], T]) -> T:
        """Run `work` atomically on this session's table and the shared one.

        `work` may be run again after a conflict. It raises only before it has changed anything.
        A session exists while its table is not empty, and was last used at `now`.
        """

    @abstractmethod
    def shared_values(self, prefix: str) -> list[Any]:
        """The values in the shared table whose keys start with `prefix`."""

    @abstractmethod
    def idle_sessions(self, before: float, limit: int) -> list[str]:
        """Ids of sessions last used before this time, the longest idle first."""
