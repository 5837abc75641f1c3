"""The JSON Schema of a policy file, for editors."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from checkrail.policy.model import Policy
from checkrail.policy.operators import OPERATORS
from checkrail.policy.rules import rule_kinds

_CONDITION_KEYS = ("when", "where", "error_when", "clean_when", "determined_when")
_CONDITION = {"$ref": "#/$defs/Condition"}


def policy_schema() -> dict[str, Any]:
    kinds = rule_kinds().values()
    models: list[type[BaseModel]] = [Policy, *kinds]
    _, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]
    del definitions["Rule"]
    for kind in kinds:
        definitions[kind.__name__]["required"].append("kind")
    for definition in definitions.values():
        for key, field in definition.get("properties", {}).items():
            if key in _CONDITION_KEYS:
                field["anyOf"] = [_CONDITION, {"type": "null"}]
    definitions["Condition"] = _condition_schema()
    policy: dict[str, Any] = definitions.pop("Policy")
    policy["properties"]["rules"]["items"] = {
        "oneOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **policy,
        "$defs": definitions,
    }


def _condition_schema() -> dict[str, Any]:
    several = {"type": "array", "items": _CONDITION, "minItems": 1}
    operators: dict[str, Any] = {name: {} for name in (*OPERATORS, "len", "ref")}
    return {
        "type": "object",
        "description": "A map of path to value or to {operator: operand}. All must hold.",
        "properties": {"any": several, "all": several, "not": _CONDITION},
        "patternProperties": {
            r"^(args|context|result|prior)(\.|$)": {
                "properties": operators,
                "additionalProperties": False,
            }
        },
        "additionalProperties": False,
        "minProperties": 1,
    }
