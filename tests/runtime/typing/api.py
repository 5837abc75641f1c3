"""Checked by strict mypy, which also reports an ignore comment that was not needed."""

from typing import assert_type

from checkrail import Guard, Policy
from checkrail.rules import Limit

guard = Guard(Policy(rules=[Limit(id="cap", tools="refund", max=3, window="1d")]))


@guard.tool
def look(order: str) -> int:
    return len(order)


@guard.tool(write=True)
async def refund(order: str, amount: float) -> str:
    return order


async def use() -> None:
    assert_type(look("o1"), int)
    assert_type(await refund("o1", amount=1), str)
    look(1)  # type: ignore[arg-type]
    await refund("o1")  # type: ignore[call-arg]
