import json

import typer


def schema() -> None:
    """Print the JSON Schema of a policy file, for editors.

    Example: checkrail schema > policy.schema.json
    """
    from checkrail.policy.schema import policy_schema

    print(json.dumps(policy_schema(), indent=2))


def register(app: typer.Typer) -> None:
    app.command()(schema)
