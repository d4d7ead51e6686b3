"""`sfit sandbox`, through its command line."""

import os
import subprocess
import sys
from pathlib import Path

from tests.cluster.harness import until

SFIT = Path(sys.executable).with_name("sfit")


def sandbox(*argv):
    return subprocess.run([SFIT, "sandbox", *argv], capture_output=True, text=True, timeout=300)


def processes_in(namespace):
    def namespace_of(process):
        try:
            return os.readlink(process / "ns/net")
        except OSError:
            return None

    return [
        process for process in Path("/proc").glob("[0-9]*") if namespace_of(process) == namespace
    ]


def test_up_run_down_and_up_again(tmp_path):
    folder = tmp_path / "a folder with spaces, and a name" / ("too long for a socket" * 5)
    assert sandbox("up", folder).returncode == 0
    try:
        assert "is up already" in sandbox("up", folder).stderr
        assert (
            sandbox("run", folder, "--", "sh", "-c", "id -un; pwd").stdout
            == f"user1\n{folder}/home\n"
        )
        assert sandbox("run", folder, "--admin", "--", "id", "-un").stdout == "root\n"
        assert sandbox("run", folder, "--", "sh", "-c", "exit 7").returncode == 7
        assert sandbox("run", folder, "--", "srun", "-N2", "true").returncode == 0
        assert (
            sandbox("run", folder, "--", "ip", "-o", "link", "show", "up").stdout.count("\n") == 1
        )
        sandbox("run", folder, "--", "sbatch", "--wrap=setsid sleep 1000 & sleep 1000")
        namespace = sandbox("run", folder, "--", "readlink", "/proc/self/ns/net").stdout.strip()
        assert len(processes_in(namespace)) >= 7
        accounting = "run", folder, "--", "sacct", "-nXPo", "JobID,State"
        until(lambda: "1|COMPLETED" in sandbox(*accounting).stdout)  # it takes some seconds
        assert sandbox("down", folder).stdout == "Down.\n"
        assert processes_in(namespace) == []
        assert "nothing is up" in sandbox("run", folder, "--", "true").stderr
        assert sandbox("down", folder).returncode == 0

        assert sandbox("up", "--stock", folder).returncode == 0
        assert "1|COMPLETED" in sandbox(*accounting).stdout
        sandbox("run", folder, "--", "sbatch", "--hold", "--job-name=stock", "--wrap=:")
        shown = sandbox("run", folder, "--", "squeue", "-hn", "stock", "-O", "admin_comment").stdout
        assert shown.strip() == "(null)"
    finally:
        sandbox("down", folder)


def test_a_folder_with_other_files_is_not_used(tmp_path):
    (tmp_path / "thesis.tex").touch()
    refused = sandbox("up", tmp_path)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
