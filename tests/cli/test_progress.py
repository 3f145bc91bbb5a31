import io
import sys
import threading

from meshwright.cli import progress


def test_a_name_cannot_steer_the_terminal(monkeypatch):
    written = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            written.set()

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_TERMINAL_SECONDS", 0.01)
    with progress.progress() as stage:
        stage("tracing \x1b[2Jstep")
        assert written.wait(60)
    assert "tracing \u241b[2Jstep (" in terminal.getvalue()
    assert "\x1b[2J" not in terminal.getvalue()
