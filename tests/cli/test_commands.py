import sys
from pathlib import Path

import pytest
from typer.main import get_command

from checkrail.cli.main import build_app, main


def commands(group, *words):
    for name, command in getattr(group, "commands", {}).items():
        yield pytest.param(command, id=" ".join((*words, name)))
        yield from commands(command, *words, name)


@pytest.mark.parametrize("command", list(commands(get_command(build_app()))))
def test_help_has_an_example(command):
    assert f" {command.name}" in command.help.partition("Example")[2]


def test_regress_add_refuses_a_file_without_runs(monkeypatch, capsys):
    Path("empty.jsonl").touch()
    monkeypatch.setattr(sys, "argv", ["checkrail", "regress", "add", "empty.jsonl"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "no runs in empty.jsonl" in capsys.readouterr().err
