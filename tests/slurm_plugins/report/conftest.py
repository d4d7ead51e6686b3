import io
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from slurm_plugins.cli.main import main
from tests.slurm_plugins.report.stores import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "a state? 100%")


@pytest.fixture
def sfit_report(monkeypatch, capfd):
    """Runs the command in this process, with an ASCII terminal."""

    def run(state_dir, *args):
        argv = ["sfit", "--config", "/dev/null", "--state", state_dir, "report", *args]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
            status = main()
        stdout = terminal.detach().getvalue().decode()
        return SimpleNamespace(returncode=status, stdout=stdout, stderr=capfd.readouterr().err)

    return run
