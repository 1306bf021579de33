"""A slow save or load shows one bar on a terminal, and a quick one, or one in a log, shows none."""

import io
import sys
import threading

import pytest

import pydist
from pydist.reshard.executor import progress
from tests.checkpoint.state.small_runs import trained


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Overdue(threading.Timer):
    """A timer whose time is up as soon as it starts, as if the work were slow."""

    def start(self):
        self.function()


def shown_by_each_call(folder, monkeypatch, kind):
    state = trained(1)
    model = state["model"]
    layout = pydist.layout_of(model)
    calls = {
        "save_state": lambda: pydist.save_state(folder / "state", state),
        "load_state": lambda: pydist.load_state(folder / "state", state),
        "save_checkpoint": lambda: pydist.save_checkpoint(folder / "model", layout, model),
        "load_checkpoint": lambda: pydist.load_checkpoint(folder / "model", layout),
        "in the background": lambda: pydist.save_state(folder / "x", state, background=True).wait(),
        "unwanted": lambda: pydist.load_checkpoint(folder / "model", layout, progress=False),
    }
    shown = {}
    for name, call in calls.items():
        monkeypatch.setattr(sys, "stderr", stream := kind())
        call()
        shown[name] = stream.getvalue()
    return shown


def test_a_slow_call_shows_one_bar_that_comes_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "Timer", Overdue)
    shown = shown_by_each_call(tmp_path, monkeypatch, Terminal)
    assert (shown.pop("in the background"), shown.pop("unwanted")) == ("", "")
    for name, text in shown.items():
        assert text.count("\n") == 1, name
        assert text.split("\r")[-1].startswith(f"{name[:4]}: 100%"), name


@pytest.mark.parametrize("kind", [Terminal, io.StringIO])
def test_a_quick_call_or_a_log_gets_no_bar(tmp_path, monkeypatch, kind):
    if kind is Terminal:
        monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    else:
        monkeypatch.setattr(threading, "Timer", Overdue)
    assert set(shown_by_each_call(tmp_path, monkeypatch, kind).values()) == {""}
