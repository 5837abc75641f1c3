"""The options of the commands that ask a judge."""

from pathlib import Path
from typing import Annotated

import typer

CACHE = Path(".checkrail/verdicts")

BaseUrl = Annotated[
    str | None,
    typer.Option("--base-url", metavar="URL", help="An OpenAI-compatible endpoint for the judge."),
]
Provider = Annotated[
    str | None,
    typer.Option(
        "--provider",
        metavar="openai|anthropic",
        help="Which API to speak. Default: anthropic for a claude model with no --base-url.",
    ),
]
RubricFile = Annotated[
    Path | None,
    typer.Option("--rubric", help="Your own rubric: YAML, or plain text for a pass/fail one."),
]
