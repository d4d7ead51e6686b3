import os
import signal
import sys
from subprocess import CompletedProcess
from unittest import mock

import pytest

from slurm_plugins.cli.main import run
from slurm_plugins.exits import status_of


@pytest.fixture
def sfit(tmp_path, monkeypatch, capfd):
    """Runs sfit in this process, in tmp_path, with the state in a folder there."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.toml").touch()

    def sfit(*words, piped="", state="state"):
        words = ["--config", "empty.toml", *(["--state", state] if state else []), *words]
        (tmp_path / "piped").write_text(piped)
        with open("piped") as stdin, mock.patch.object(sys, "stdin", stdin):
            status = status_of(lambda: run(words))
        return CompletedProcess(words, status, *capfd.readouterr())

    on_sigterm = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ):
        yield sfit
    signal.signal(signal.SIGTERM, on_sigterm)
