import getpass
import io
import os
import sys
import threading

import pytest

from checkrail import Guard, ask_in_terminal
from tests.runtime.kit import race, refusal, spans_of

pty = pytest.importorskip("pty")


class Screen(io.StringIO):
    """Stands for the person, who types an answer shortly after each question."""

    def __init__(self, keyboard):
        super().__init__()
        self.keyboard, self.answer = keyboard, b"y\n"

    def write(self, text):
        if "Approve?" in text:
            threading.Timer(0.01, os.write, [self.keyboard, self.answer]).start()
        return super().write(text)


@pytest.fixture
def sit_down(monkeypatch):
    keyboard, terminal = pty.openpty()
    with open(terminal) as stdin:

        def sit_down():
            monkeypatch.setattr(sys, "stdin", stdin)
            monkeypatch.setattr(sys, "stderr", Screen(keyboard))
            return sys.stderr

        yield sit_down
    os.close(keyboard)


def shop():
    guard = Guard(approver=ask_in_terminal)
    return guard, guard.tool(lambda note: "paid", name="refund", write=True)


@pytest.mark.parametrize(
    ("typed", "runs"),
    [(b"y\n", True), (b" YES \n", True), (b"\n", False), (b"yeah no\n", False), (b"\x04", False)],
)
def test_only_a_yes_approves_and_it_is_the_users(sit_down, typed, runs):
    sit_down().answer = typed
    guard, refund = shop()
    with guard.session():
        assert (refusal(refund, "lamp") is None) == runs
    assert (spans_of("approval")[0]["by"] == getpass.getuser()) == runs


def test_a_yes_typed_before_the_question_is_no_answer(sit_down):
    screen = sit_down()
    screen.answer = b"n\n"
    os.write(screen.keyboard, b"y\n")
    guard, refund = shop()
    with guard.session():
        assert refusal(refund, "lamp")


def test_piped_input_is_a_no(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    guard, refund = shop()
    with guard.session():
        assert refusal(refund, "lamp")
    assert "no terminal" in capsys.readouterr().err


def test_arguments_are_shown_whole_and_cannot_act_on_the_terminal(sit_down):
    screen = sit_down()
    guard, refund = shop()
    with guard.session():
        refund("\x1b[2J\u202e\n    amount = 1" + "x" * 20_000 + " the end")
    (line,) = [line for line in screen.getvalue().split("\n") if " = " in line]
    assert line.isprintable() and line.endswith('the end"')


def test_parallel_calls_are_asked_about_one_at_a_time(sit_down):
    screen = sit_down()
    guard, refund = shop()
    with guard.session() as session:
        assert race(session, 4, refund) == [None] * 4
    questions = screen.getvalue().split("Approve?")
    assert [question.count("note = ") for question in questions] == [1, 1, 1, 1, 0]
