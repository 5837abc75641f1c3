"""Reading values as numbers and as times."""

import math
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

_DECIMAL_TEXT = re.compile(r"[+-]?[0-9]{1,400}(\.[0-9]{1,400})?")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_WIDEST_ZONE = timedelta(hours=14)


def as_number(value: Any) -> int | Decimal | None:
    """An exact, finite number. A float means its shortest decimal, so 0.1 + 0.2 is 0.3."""
    kind = type(value)
    if kind is int or (kind is Decimal and value.is_finite()):
        exact: int | Decimal = value
        return exact
    if kind is float:
        return Decimal(repr(value)) if math.isfinite(value) else None
    if kind is str and _DECIMAL_TEXT.fullmatch(value):
        return Decimal(value)
    return None


def number_text(number: int | Decimal) -> str:
    """One spelling for each number: 100, 100.0 and 1E+2 are all `100`."""
    text = format(Decimal(number), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def as_time(value: Any) -> datetime | None:
    if type(value) is str and _ISO_DATE.match(value):
        try:
            return datetime.fromisoformat(value)
        except ValueError:
            pass
    return None


def order(left: Any, right: Any) -> int | None:
    """-1, 0 or 1 for two numbers or two times; None where they have no order."""
    first, second = as_number(left), as_number(right)
    if first is not None and second is not None:
        return (first > second) - (first < second)
    early, late = as_time(left), as_time(right)
    if early is None or late is None:
        return None
    if (early.tzinfo is None) != (late.tzinfo is None):
        # A time without a zone could be in any, so only a wider gap than that has an order.
        early, late = (time if time.tzinfo else time.replace(tzinfo=UTC) for time in (early, late))
        if abs(early - late) <= _WIDEST_ZONE:
            return None
    return (early > late) - (early < late)
