"""The `checkrail` command: exit 0 when clean, 1 on a finding and 2 on bad input."""

import importlib
import io
import pkgutil
import sys

import typer

from checkrail.cli import commands
from checkrail.trace.errors import InputError
from checkrail.trace.terminal import printable


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def checkrail() -> None:
        """Read, grade and audit the traces of guarded agents, and check their policies.

        Every command exits 0 when clean, 1 on a finding and 2 on bad input.
        """

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="checkrail")
    except (InputError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
