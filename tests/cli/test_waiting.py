"""A silent command says what it is doing. The clock is the test's own."""

import io
import sys
import threading

import pytest
from tqdm import tqdm

from ipujax.cli import main, waiting

BLOCKED = """
import jax.numpy as jnp, optax
import threading
has_spoken = threading.Event()
def loss(w, x):
    assert has_spoken.wait(60)
    return (x @ w).sum()
def build(): return loss, optax.sgd(0.1), jnp.ones((4, 4)), jnp.ones((4, 4))
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(waiting, "monotonic", lambda: now[0])
    return now


def test_a_log_gets_a_line_for_each_activity_after_two_silent_seconds(clock):
    log = io.StringIO()
    status = waiting.Status(log)
    looks = {1: "loading", 2: "planning", 3: "compiling", 9: "planning", 33: "planning"}
    for seconds, activity in looks.items():
        clock[0] = seconds
        status.show(activity)
    status.watching(log).write("a note\n")
    clock[0] = 34
    status.show("training")
    assert log.getvalue() == "planning... 2 s\nplanning... 33 s\na note\n"


def test_a_terminal_keeps_none_and_an_open_line_is_left_alone(clock):
    terminal = Terminal()
    status = waiting.Status(terminal)
    clock[0] = 2
    status.show("planning")
    status.watching(terminal).write("Tea is")
    clock[0] = 9
    status.show("generating")
    assert terminal.getvalue().split("\r\x1b[K") == ["", "planning... 2 s", "Tea is"]


def test_the_status_waits_for_a_progress_bar_and_returns_after_it(clock):
    terminal = Terminal()
    status = waiting.Status(terminal)
    with tqdm(total=3, leave=False, file=status.watching(terminal)):
        clock[0] = 5
        status.show("planning")
    clock[0] = 9
    status.show("compiling")
    assert "planning" not in terminal.getvalue() and terminal.getvalue().endswith("compiling... 9 s")


def test_a_command_names_what_it_waits_for(tmp_path, monkeypatch, capsys):
    (tmp_path / "blocked_model.py").write_text(BLOCKED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(waiting, "_PATIENCE_SECONDS", 0.02)

    class Listening(io.StringIO):
        def write(self, text):
            if "tracing the model" in text:
                sys.modules["blocked_model"].has_spoken.set()
            return super().write(text)

    threads = set(threading.enumerate())
    monkeypatch.setattr(sys, "stderr", Listening())
    assert main(["estimate", "blocked_model:build"]) == 0
    assert capsys.readouterr().out.startswith("Fits")
    assert set(threading.enumerate()) <= threads
