"""Asking an approver in place, from sync and from async code."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from checkrail.runtime.denials import ApprovalRequest
from checkrail.runtime.services import Services
from checkrail.trace.logs import log

Approver = Callable[[ApprovalRequest], Any]


def ask(
    approver: Approver, request: ApprovalRequest, loop: asyncio.AbstractEventLoop | None
) -> Any:
    """Ask from sync code. `loop` is the one that entered the session, if any did."""
    answer = approver(request)
    if not inspect.isawaitable(answer):
        return answer
    if _running_loop():
        if inspect.iscoroutine(answer):
            answer.close()
        raise RuntimeError(
            "a sync tool on the event loop can't wait for an async approver; "
            "make the tool async, or call it in a thread"
        )
    if loop and loop.is_running():
        return asyncio.run_coroutine_threadsafe(_awaited(answer), loop).result()
    return asyncio.run(_awaited(answer))


async def ask_async(approver: Approver, request: ApprovalRequest) -> Any:
    if inspect.iscoroutinefunction(approver):
        return await approver(request)
    # A sync approver may wait for a person, and the loop must not wait with it.
    answer = await asyncio.to_thread(approver, request)
    return await answer if inspect.isawaitable(answer) else answer


def announce(services: Services, request: ApprovalRequest) -> None:
    """Tell `on_request` of a new request. Its failure leaves the request pending."""
    if services.on_request is None:
        return
    try:
        services.on_request(request)
    except Exception as error:
        log.error("on_request failed", error=services.shown(f"{type(error).__name__}: {error}"))


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
