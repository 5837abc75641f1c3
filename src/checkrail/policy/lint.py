"""Where a policy and the tools that it guards don't match."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol

from checkrail.policy.errors import suggest
from checkrail.policy.fields import argument_path
from checkrail.policy.model import Policy
from checkrail.policy.rules.base import Rule
from checkrail.policy.rules.grounded import Grounded
from checkrail.policy.rules.machine import Machine
from checkrail.policy.rules.repeat import Repeat
from checkrail.policy.selectors import Selector, listed

_FINAL_ARGUMENTS = ("text", "determined")


class ToolShape(Protocol):
    @property
    def type(self) -> str: ...
    @property
    def write(self) -> bool: ...
    @property
    def argument_names(self) -> Collection[str] | None:
        """None where the tool takes any."""


def mismatches(policy: Policy, tools: Mapping[str, ToolShape]) -> Iterator[str]:
    def covered(patterns: Collection[str]) -> list[str]:
        selector = Selector(patterns, policy.groups)
        return [
            name for name, tool in tools.items() if selector.covers(name, tool.type, tool.write)
        ]

    named = [(f"group {g!r}", name) for g, names in policy.groups.items() for name in listed(names)]
    named += [(f"rule {r.id!r}", name) for r in policy.stated_rules for _, name in r.named_tools()]
    for owner, name in dict.fromkeys(named):
        if tools and not name.startswith("$") and not covered([name]):
            yield f"{owner} names {name!r}, which matches no tool; {suggest(name, tools)}"

    def arguments_of(patterns: Collection[str]) -> dict[str, Collection[str] | None]:
        known = {name: tools[name].argument_names for name in covered(patterns)}
        return known | ({"$final": _FINAL_ARGUMENTS} if "$final" in patterns else {})

    for rule in policy.stated_rules:
        yield from dict.fromkeys(_unknown_arguments(rule, arguments_of))
        if isinstance(rule, Machine):
            yield from _stray_states(rule)

    if policy.keeps_defaults and any(rule.id == "write_approval" for rule in policy.stated_rules):
        asking = [name for r in policy.active_rules if r.action == "ask" for name in r.covered]
        unasked = sorted(set(covered(["$write"])) - set(covered(asking)))
        if unasked:
            yield (
                "rule 'write_approval' replaces the default one, which leaves "
                f"{', '.join(unasked)} under no approval rule"
            )


def _unknown_arguments(
    rule: Rule, arguments_of: Callable[[Collection[str]], Mapping[str, Collection[str] | None]]
) -> Iterator[str]:
    ignored = listed(rule.ignore) if isinstance(rule, Repeat) else []
    ignored_paths = [argument_path(name) for name in ignored]
    # These need only be in one of the rule's tools.
    optional = rule.checked_paths if isinstance(rule, Grounded) else ignored_paths
    for patterns, path in [*rule.readings(), *((rule.covered, each) for each in ignored_paths)]:
        if path.root not in ("args", "prior") or not path.keys or path.keys[0] == "*":
            continue
        known, first = arguments_of(patterns), path.keys[0]
        lacking = {
            tool: names for tool, names in known.items() if names is not None and first not in names
        }
        said = f"rule {rule.id!r} {'ignores' if path in ignored_paths else 'reads'} {path.text}"
        if path not in optional:
            for tool, names in lacking.items():
                yield f"{said}, which {tool} lacks; {suggest(first, names)}"
        elif known and len(lacking) == len(known):
            hint = suggest(first, {name for names in lacking.values() for name in names})
            yield f"{said}, which none of its tools has; {hint}"


def _stray_states(rule: Machine) -> Iterator[str]:
    left = dict.fromkeys(state for each in rule.transitions for state in listed(each.from_))
    entered = {rule.initial, *(each.to for each in rule.transitions)}
    if rule.initial not in left:
        hint = suggest(rule.initial, left)
        yield f"rule {rule.id!r} starts in {rule.initial!r}, which no transition leaves; {hint}"
        return
    for state in left:
        if state not in entered:
            hint = suggest(state, entered)
            yield f"rule {rule.id!r} leaves the state {state!r}, which nothing leads to; {hint}"
