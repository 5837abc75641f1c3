"""Names for objects that can't be read by value. Nothing here keeps such an object alive."""

import gc
import os
import weakref
from hashlib import blake2b
from typing import Any

_MAX_MARKERS = 4096

_salt = os.urandom(16)
_living: dict[int, tuple[weakref.ref[Any], str]] = {}
_markers: dict[int, tuple[object, str]] = {}


def fresh_identity() -> str:
    return "x" + os.urandom(8).hex()


def identity(value: Any) -> str:
    """Return a name that stays with this object, and does not pass to the next at its address."""
    address = id(value)
    if type(value) is object:  # a bare marker holds nothing, so its address can be kept taken
        if len(_markers) >= _MAX_MARKERS:
            _markers.clear()
        return _markers.setdefault(address, (value, fresh_identity()))[1]
    try:
        watch = weakref.ref(value, lambda _: _living.pop(address, None))
    except TypeError:
        return _by_address_and_content(value)
    return _living.setdefault(address, (watch, fresh_identity()))[1]


def _by_address_and_content(value: Any) -> str:
    """Without word of its death, what an object holds tells it from an earlier one there."""
    held = tuple(
        hash(item) if type(item) in (str, bytes, int, float) else id(item)
        for item in gc.get_referents(value)
    )
    return "x" + blake2b(b"%d %d" % (id(value), hash(held)), key=_salt, digest_size=8).hexdigest()
