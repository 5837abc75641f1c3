"""What the guard knows of a tool, and how a Python call becomes its named arguments."""

import builtins
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Final

from checkrail.policy.errors import suggest
from checkrail.runtime.foreign import PLAIN, is_context, marks_context

# The argument under which a method's `subject` stands.
SUBJECT: Final = "self"
NOT_GIVEN: Final[Any] = object()

_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Binder:
    """Names a call's arguments, so that positional, keyword and default ones come out alike."""

    def __init__(
        self,
        function: Callable[..., Any],
        injected: Collection[str] = (),
        subject: Callable[[Any], Any] | None = NOT_GIVEN,
    ) -> None:
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        self._takes_any = Parameter.VAR_KEYWORD in kinds
        self._is_simple = kinds <= set(_NAMED)
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._required = {name for name, p in parameters.items() if p.default is Parameter.empty}
        self._positional = [
            n for n, p in parameters.items() if p.kind is not Parameter.KEYWORD_ONLY
        ]
        first = next(iter(parameters), None)
        self._bound_to = function.__self__ if inspect.ismethod(function) else None
        self.receiver = first if first in ("self", "cls") and self._bound_to is None else None
        self.is_method = bool(self.receiver) or self._bound_to is not None
        self.lacks_subject = self.is_method and subject is NOT_GIVEN
        self._subject = None if subject is NOT_GIVEN else subject
        if self._subject and not self.is_method:
            raise TypeError("subject is for methods, and the first parameter is not self or cls")
        self.check_names("injected", injected)
        hinted = (name for name, hint in _hints(function).items() if marks_context(hint))
        self.left_out = frozenset({*injected, *hinted, *filter(None, [self.receiver])})

    def check_names(self, option: str, names: Collection[str]) -> None:
        valid = [*self.signature.parameters, *([SUBJECT] if self._subject else [])]
        for name in names:
            if name not in valid and not self._takes_any:
                raise TypeError(f"{option} names {name!r}, not a parameter; {suggest(name, valid)}")

    @property
    def argument_names(self) -> list[str] | None:
        if self._takes_any:
            return None
        names = [name for name in self.signature.parameters if name not in self.left_out]
        return [*names, SUBJECT] if self._subject else names

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Raises TypeError for a call that the function would refuse."""
        named = self._bind_simply(args, kwargs) if self._is_simple else None
        if named is None:
            named = self._bind_fully(args, kwargs)
        receiver = named[self.receiver] if self.receiver else self._bound_to
        for name in self.left_out:
            named.pop(name, None)
        if not PLAIN.issuperset(map(type, named.values())):
            named = {name: v for name, v in named.items() if not is_context(v)}
        if self._subject:
            named[SUBJECT] = self._subject(receiver)
        return named

    def _bind_simply(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """The usual call, several times faster than `Signature.bind`. None for any other."""
        given = dict(zip(self._positional, args))  # noqa: B905 (lengths are compared below)
        if not kwargs and len(args) == len(given) == len(self._defaults):
            return given
        given |= kwargs
        named = self._defaults | given
        fits = len(given) == len(args) + len(kwargs) and len(named) == len(self._defaults)
        return named if fits and self._required <= given.keys() else None

    def _bind_fully(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if self.signature.parameters[name].kind is Parameter.VAR_KEYWORD:
                # A keyword can share its name with a positional-only parameter.
                named |= {f"**{key}" if key in named else key: item for key, item in value.items()}
            else:
                named[name] = value
        return named

    def with_defaults(self, args: Mapping[str, Any], receiver: Any = None) -> dict[str, Any]:
        """The arguments of a call that is known only by its keywords."""
        receiver = receiver if self.receiver else self._bound_to
        defaults = {k: v for k, v in self._defaults.items() if v is not Parameter.empty}
        named = {k: v for k, v in (defaults | dict(args)).items() if k not in self.left_out}
        if self._subject and receiver is not None:
            named[SUBJECT] = self._subject(receiver)
        return named

    def edited(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], edits: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with some arguments replaced."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        *_, last = self.signature.parameters
        for name, value in edits.items():
            if name in bound.arguments and not (self._takes_any and name == last):
                bound.arguments[name] = value
            else:
                bound.arguments[last][name.removeprefix("**")] = value
        return bound.args, bound.kwargs


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except Exception:  # a name that only type checkers see; contexts are then known by value
        hints = dict(getattr(function, "__annotations__", {}))
    hints.pop("return", None)
    return hints


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    type: str = "tool"
    write: bool = False
    redact: tuple[str, ...] = ()
    fails_cleanly: tuple[builtins.type[BaseException], ...] = ()
    # These two are None for a tool that only a framework knows.
    binder: Binder | None = None
    function: Callable[..., Any] | None = None

    @property
    def argument_names(self) -> list[str] | None:
        return self.binder.argument_names if self.binder else None
