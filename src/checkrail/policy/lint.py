"""Where a policy and the tools that it guards don't match."""

from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

from checkrail.policy.errors import suggest
from checkrail.policy.model import Policy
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

    for rule in policy.stated_rules:
        for patterns, path in rule.readings():
            if path.root not in ("args", "prior") or not path.keys:
                continue
            known = {name: tools[name].argument_names for name in covered(patterns)}
            if "$final" in patterns:
                known["$final"] = _FINAL_ARGUMENTS
            for name, arguments in known.items():
                if arguments is not None and path.keys[0] not in arguments:
                    hint = suggest(path.keys[0], arguments)
                    yield f"rule {rule.id!r} reads {path.text}, which {name} lacks; {hint}"

    if policy.keeps_defaults and any(rule.id == "write_approval" for rule in policy.stated_rules):
        asking = [name for r in policy.active_rules if r.action == "ask" for name in r.covered]
        unasked = sorted(set(covered(["$write"])) - set(covered(asking)))
        if unasked:
            yield (
                "rule 'write_approval' replaces the default one, which leaves "
                f"{', '.join(unasked)} under no approval rule"
            )
