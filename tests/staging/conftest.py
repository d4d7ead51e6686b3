import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import slowfs
from staging import tiers
from tests.staging.preloaded import PreloadedSfit

PATIENCE_S = int(os.environ.get("PATIENCE_S", 120))
SFIT = Path(sys.executable).with_name("sfit")
# Root passes every permission check, so the command runs as someone who merely owns root's files.
AS_USER = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
PRELOADED = PreloadedSfit(AS_USER)


def run_to_end(command, cwd=".", **streams):
    """Only an ordinary user's `sfit`, with its output captured, can use the preloaded process."""
    if command[: len(AS_USER) + 1] == [*AS_USER, SFIT] and not streams:
        return PRELOADED.run(command[len(AS_USER) :], os.path.abspath(cwd), PATIENCE_S)
    options = {"text": True, "errors": "replace", "capture_output": not streams, **streams}
    return subprocess.run(command, cwd=cwd, timeout=PATIENCE_S, **options)


class Site:
    """A shared directory and a tier, and `sfit stage` as an ordinary user runs it on them."""

    def __init__(self, shared, tier):
        self.shared, self.tier, self.out = shared, tier, shared / "out"
        self.backing = Path(str(shared).replace("/guest/nfs/", "/guest/disk/export/"))
        """As its server has it."""
        self.out.mkdir()

    def command(self, script, *options, prefix=AS_USER):
        """The periodic flush never comes, however slow the test is, unless `options` ask for it."""
        stage = [SFIT, "stage", "run", "--always", "--tier", self.tier, "--flush-every=1000"]
        stage += options or ["--out=out"]
        return [*prefix, *stage, "--", "bash", "-ec", script]

    def run(self, script, *options, status=0, prefix=AS_USER, **more):
        command = self.command(script, *options, prefix=prefix)
        done = run_to_end(command, **{"cwd": self.shared} | more)
        assert done.returncode == status, done.stderr
        return done

    def start(self, script, *options, prefix=AS_USER):
        """`pause` in the script says so on stdout, and waits for a line on stdin."""
        script = f"pause() {{ echo paused; read -r _; }}\n{script}"
        command = self.command(script, *options, prefix=prefix)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return Job(command, cwd=self.shared, text=True, start_new_session=True, **pipes)

    def stage(self, *argv, status=0):
        done = run_to_end([*AS_USER, SFIT, "stage", *argv])
        assert done.returncode == status, done.stderr
        return done

    @property
    def journals(self):
        return sorted(self.tier.glob("slurmfit-*/runs/*"))


class Job(subprocess.Popen):
    def until_paused(self):
        assert self.stdout.readline() == "paused\n", self.communicate()
        return self

    def resume(self):
        self.stdin.write("\n")
        self.stdin.flush()
        return self

    def finish(self, status=0):
        self.said, self.complaints = self.communicate("\n", timeout=PATIENCE_S)
        assert self.returncode == status, self.complaints
        return self

    def kill_all(self):
        os.killpg(self.pid, 9)
        self.communicate()


@pytest.fixture(autouse=True, scope="session")
def _stop_preloaded():
    yield
    PRELOADED.close()


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def ram():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir(0o700)
    if tiers.Tier(path).speed is tiers.Speed.RAM:
        pytest.skip("needs temporary files on a disk")
    return path


@pytest.fixture
def site(tmp_path, ram):
    """`make test-nfs` names another place for the shared directory."""
    return Site(Path(tempfile.mkdtemp(dir=os.environ.get("SFIT_TEST_NFS", tmp_path))), ram)


@pytest.fixture(scope="session")
def mount_slow(tmp_path_factory):
    if not os.access("/dev/fuse", os.W_OK) or os.geteuid() or not shutil.which("pkg-config"):
        pytest.skip("needs root, /dev/fuse and libfuse3-dev; run `make test`")
    program = slowfs.build(tmp_path_factory.mktemp("slowfs"))
    return lambda backing, at, *options: slowfs.mounted(program, backing, at, options)


@pytest.fixture
def slow_site(tmp_path, ram, mount_slow):
    """`backing` shows the shared files with no delay and no cache."""
    with mount_slow(tmp_path / "backing", tmp_path / "slow", "nopagecache") as shared:
        site = Site(shared, ram)
        site.backing = tmp_path / "backing"
        yield site


@pytest.fixture
def small_tier(tmp_path):
    if os.geteuid():
        pytest.skip("needs root, to mount a tmpfs")
    (tier := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20M", "none", tier], check=True)
    yield tier
    subprocess.run(["umount", "--lazy", tier], check=True)
