"""The rule kinds. Each module here that defines a `Rule` with a `kind` adds that kind."""

import importlib
import pkgutil
from functools import cache

from checkrail.policy.rules.base import Rule


@cache
def rule_kinds() -> dict[str, type[Rule]]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {rule.model_fields["kind"].default: rule for rule in Rule.__subclasses__()}
