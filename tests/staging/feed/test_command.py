"""`sfit feed`, as a user runs it."""

import gc
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from slurm_plugins.cli.main import main
from staging.feed import FeedError, FeedLoader
from tests.staging.feed.rig import as_values, serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def sfit(*argv, without=("torch",)):
    hide = f"import sys; sys.modules.update(dict.fromkeys({without}))"
    code = f"{hide}; from slurm_plugins.cli.main import main; sys.exit(main())"
    return [sys.executable, "-c", code, *map(str, argv)]


def run(*argv, **options):
    return subprocess.run(sfit(*argv, **options), capture_output=True, text=True, timeout=600)


def run_here(*argv):
    """In this process, whose settings it must leave alone. Returns the exit status."""
    with (
        patch.object(sys, "argv", ["sfit", *map(str, argv)]),
        patch.object(signal, "signal"),
        patch.object(gc, "set_threshold"),
        patch.dict(os.environ),
    ):
        return main()


@contextmanager
def serving(*argv):
    with subprocess.Popen(sfit("feed", "serve", "--json", *argv), stdout=subprocess.PIPE) as server:
        try:
            yield server, json.loads(server.stdout.readline())
        finally:
            server.terminate()


def test_pack_and_serve_without_torch_and_outlive_a_restart(
    arrays, tmp_path, monkeypatch, set_retry_speed
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NUMBA_OPT", "0")  # the commands then compile sooner
    monkeypatch.delenv("SFIT_FEED_TOKEN_FILE", raising=False)
    np.savez(tmp_path / "in.npz", **arrays)
    folder = tmp_path / "packed"
    packed = json.loads(run("feed", "pack", tmp_path / "in.npz", folder, "--json").stdout)
    assert (packed["rows"], packed["subsets"]) == (3000, ["train"])

    with serving(folder, "--listen", "127.0.0.1:0") as (server, ready):
        token_file = tmp_path / ".config/slurmfit/feed.token"
        assert ready["token_file"] == str(token_file)
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        shown = [Path(f"/proc/{server.pid}/{name}").read_bytes() for name in ("cmdline", "environ")]
        assert token_file.read_bytes().strip() not in b"".join(shown)
        patient = iter(FeedLoader(ready["address"], [3], batch_size=100, timeout_s=200))
        set_retry_speed(0.01)
        hasty = FeedLoader(ready["address"], [3], batch_size=100, timeout_s=1)
        set_retry_speed(1)
        before = next(patient)
    assert server.returncode == -signal.SIGTERM
    with pytest.raises(FeedError, match=f"gave up on the feed server at {ready['address']}"):
        list(hasty)
    serve(folder, token_file, address=ready["address"])
    assert as_values([before, *patient]) == as_values(FeedLoader(folder, [3], batch_size=100))


def test_it_listens_on_loopback_unless_told_otherwise(capfd):
    assert run_here("feed", "serve", "--help") == 0
    assert "[default: 127.0.0.1:6841]" in " ".join(capfd.readouterr().out.split())


def test_mistakes_get_one_line(folder, token_file, tmp_path, capfd):
    for name, (text, mode) in {"open": ("a" * 64, 0o640), "short": ("hunter2", 0o600)}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        start = ["serve", folder, f"--listen=127.0.0.1:{taken.getsockname()[1]}", "--token-file"]
        for argv, message in [
            (["pack", tmp_path / "none.npz", tmp_path / "out"], "none.npz: No such file"),
            (["serve", folder, "--listen", "6841"], "give a host and a port"),
            ([*start, tmp_path / "open"], "`chmod 600` it"),
            ([*start, tmp_path / "short"], "under 32 characters"),
            ([*start, token_file], "Address already in use\n"),
        ]:
            status, stderr = run_here("feed", *argv), capfd.readouterr().err
            assert (status, stderr.count("\n")) == (2, 1), stderr
            assert message in stderr
    assert sorted(os.listdir(tmp_path)) == ["open", "short"]


@pytest.mark.parametrize("argv", [("serve", "dir"), ("pack", "in.npz", "dir")])
def test_without_the_extra_one_line_names_it(argv):
    done = run("feed", *argv, without=("numba", "cryptography"))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install '.[feed]'" in done.stderr


def test_nothing_else_depends_on_the_feed():
    assert "feed" in run("--help", without=("staging.feed", "numba", "cryptography")).stdout
    users = [
        str(path.relative_to(ROOT))
        for package in ("predictor", "slurm_plugins", "staging")
        for path in (ROOT / package).rglob("*.py")
        if "staging.feed" in path.read_text() or "staging import feed" in path.read_text()
    ]
    assert [one for one in users if "staging/feed/" not in one] == ["slurm_plugins/cli/feed.py"]
