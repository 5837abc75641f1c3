from pathlib import Path
from typing import Annotated

import typer


def graph(policy: Annotated[Path, typer.Argument(help="The policy file.")]) -> None:
    """Draw a policy's machines as a Mermaid state diagram.

    Example: checkrail graph policy.yaml > policy.mmd
    """
    from checkrail.analysis import diagram

    print(diagram.graph(policy), end="")


def register(app: typer.Typer) -> None:
    app.command()(graph)
