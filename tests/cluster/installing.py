"""What an admin does around `sfit install`, in a sandbox that has no systemd."""

import json
import re
from contextlib import contextmanager, suppress
from pathlib import Path

from slurm_plugins.setup.path_changes import content_at
from tests.cluster.harness import ASKED_MB, until

INSIDE = Path("/run/sandbox")
OPT = "system/opt/slurmfit"
# It waits for its gate, so that a test can look at it while it runs.
JOB = [f"--mem={ASKED_MB}", "job.sh"]
BODY = "while [ -e gate ]; do sleep 0.2; done; hog ${MB:-20} 2"


def files(cluster):
    paths = (path for top in ("etc", "system") for path in (cluster.folder / top).rglob("*"))
    paths = (path for path in paths if not (path.is_fifo() or path.is_socket()))
    contents = {str(path.relative_to(cluster.folder)): content_at(path) for path in paths}
    return {name: (content, getattr(content, "owner", 0)) for name, content in contents.items()}


def restart(cluster, *daemons):
    for daemon in daemons:
        cluster.stop(daemon)
        cluster.start(daemon)


def teach(cluster):
    with cluster.hook_deadline():
        cluster.teach(*([JOB[0], cluster.script(name, BODY)] for name in ("job.sh", "second.sh")))


def submit(cluster, *argv, **variables):
    with cluster.hook_deadline():
        return cluster.sbatch(*argv, **variables)


def sfit(cluster, *argv, status=0, env=()):
    done = cluster.call("env", *env, f"CC={cluster.cc}", "sfit", *argv, "--json", user="root")
    assert done.returncode == status, done.stdout + done.stderr
    assert status != 2 or done.stderr.count("\n") == 1
    return done.stderr if status == 2 else json.loads(done.stdout)


def problems(cluster, *argv):
    done = cluster.call("sfit", "doctor", "--json", *argv, user="root")
    findings = json.loads(done.stdout)["findings"]
    assert all(one["fix"] for one in findings if one["level"] != "ok")
    found = {one["check"]: one["says"] for one in findings if one["level"] == "problem"}
    assert done.returncode == bool(found)
    return found


def assert_doctor_is_soon_content(cluster):
    """Agents report each minute."""
    with suppress(AssertionError):  # the next line says what is wrong
        until(lambda: not problems(cluster), 90)
        return
    assert not (found := problems(cluster)), found


def start_unit(cluster, name):
    """As systemd would: by the unit's own user, environment and command."""
    unit = (cluster.folder / "system/etc/systemd/system" / name).read_text()
    keys = "Environment", "ExecStart"
    words = " ".join(line for key in keys for line in re.findall(f"(?m)^{key}=(.*)", unit))
    user = "".join(re.findall(r"(?m)^User=(.*)", unit)) or "root"
    start = f"cd /; setsid env -i PATH=/usr/bin {words} >>{INSIDE}/log/{name}.out 2>&1 &"
    if not (store := cluster.folder / "slurmfit").is_symlink():  # where the harness reads it
        store.symlink_to("system/var/lib/slurmfit")
    cluster._shell(f"{start} echo $! >/run/pids/{name}.pid", user)


@contextmanager
def edited(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    try:
        yield
    finally:
        path.write_text(text)


@contextmanager
def covered(cluster, path, *how):
    """In the cluster's own mounts only."""
    cluster.root("mount", *how, path)
    try:
        yield
    finally:
        cluster.root("umount", path)
