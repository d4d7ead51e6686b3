"""The private network, mounts and processes in which the sandbox lives.

Slurm's daemons listen on every address, so theirs is a network with loopback alone. When the first
process of a pid namespace dies the kernel ends all the others, so nothing can be left running.
"""

import json
import os
import shlex
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.sandbox.files import PATH, RAM_TIER, RAM_TIER_MB, ROOT, SITE_FILES, TEMPLATES

IDLE = "echo ready; exec >/dev/null 2>&1; while :; do sleep 3600 & wait; done"  # reaps orphans too


@dataclass(frozen=True)
class Namespaces:
    """Held open by two idle processes, named by their ids outside."""

    init: int
    init_started: str
    opened: int
    """Has the same mounts, and also a way through private folders to what the test user needs."""

    @classmethod
    def create(cls, folder: Path, hide_cgroups: bool) -> "Namespaces":
        as_self = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
        kinds = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        init = _hold(["unshare", *as_self, *kinds], _set_up(folder, hide_cgroups))
        namespaces = cls(init, _start_time(init), init)
        try:
            if os.geteuid() == 0:
                unshare = [*namespaces.enter(), "unshare", "--mount", "--propagation=slave"]
                namespaces = cls(init, _start_time(init), _hold(unshare, _open_paths(folder)))
            (folder / "namespaces.json").write_text(json.dumps(asdict(namespaces)))
        except BaseException:
            namespaces.destroy()
            raise
        return namespaces

    @classmethod
    def find(cls, folder: Path) -> "Namespaces | None":
        try:
            found = cls(**json.loads((folder / "namespaces.json").read_text()))
            return found if _start_time(found.init) == found.init_started else None
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return None

    def enter(self, *, opened: bool = False) -> list[str]:
        as_self = ["--user", "--preserve-credentials"] if os.geteuid() else []
        target = f"--target={self.opened if opened else self.init}"
        return ["nsenter", target, *as_self, "--net", "--mount", "--uts", "--pid"]

    def destroy(self) -> None:
        """Init dies last of those inside. The holders' launchers are outside, and follow it."""
        with ExitStack() as stack:
            handles = [os.pidfd_open(self.init)]
            for holder in {self.init, self.opened}:
                with suppress(FileNotFoundError, ProcessLookupError):
                    handles.append(os.pidfd_open(int(_status(holder)[1])))
            for handle in handles:
                stack.callback(os.close, handle)
            signal.pidfd_send_signal(handles[0], signal.SIGKILL)
            wait(handles[:1], 30)
            for handle in handles[1:]:
                wait([handle], 2)


def _status(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _start_time(pid: int) -> str:
    """Tells a process from a later one with its id. A zombie has none."""
    state, *rest = _status(pid)
    return "" if state == "Z" else rest[18]


def _hold(launcher: list[str], script: list[list[str]]) -> int:
    """Runs the script in new namespaces, leaves an idle process there, and returns its id."""
    lines = ["set -e", *map(shlex.join, script), IDLE]
    holder = subprocess.Popen(
        [*launcher, "sh", "-c", "\n".join(lines)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": PATH},
        cwd="/",
        start_new_session=True,
        text=True,
    )
    assert holder.stdout
    with holder.stdout:
        said = holder.stdout.readline().strip()
    if said != "ready":
        holder.kill()
        way_out = "; run it with sudo" if os.geteuid() else ""
        raise SfitError(f"cannot make the sandbox's namespaces ({said}){way_out}")
    return int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())


def _set_up(folder: Path, hide_cgroups: bool) -> list[list[str]]:
    script = [
        ["hostname", "localhost"],
        ["ip", "link", "set", "lo", "up"],
        # getaddrinfo(AI_ADDRCONFIG) wants an address outside 127/8. It is still on loopback.
        ["ip", "address", "add", "192.0.2.1/32", "dev", "lo"],
        ["mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run"],
        ["mkdir", "-m", "1777", "/run/pids"],
        ["mount", "--mkdir", "-t", "tmpfs", "-o", f"size={RAM_TIER_MB}M", "none", RAM_TIER],
        ["mkdir", "/run/munge", str(ROOT)],
        ["mount", "--bind", str(folder), str(ROOT)],
        ["mount", "--bind", str(ROOT / "etc"), "/etc/slurm"],
        ["mount", "--bind", str(ROOT / "etc/passwd"), "/etc/passwd"],
        ["mount", "--bind", str(ROOT / "etc/group"), "/etc/group"],
    ]
    if hide_cgroups:
        script.append(["mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup"])
    return [*script, ["mount", "--make-rshared", "/"]]


def _open_paths(folder: Path) -> list[list[str]]:
    """The sandbox, this code or its Python may lie below a private folder, such as /root.

    That folder is covered by an empty one, and only what is needed is mounted back into it.
    """
    python = Path(sys.executable).resolve().parents[1]
    code = [TEMPLATES.parents[1], SITE_FILES, Path(sys.prefix), Path(sys.base_prefix), python]
    needed = sorted({path.resolve() for path in (folder, *code)})
    closed = {path: top for path in needed if (top := _first_closed(path))}
    parked = {path: f"/run/opening/{number}" for number, path in enumerate(closed)}
    script = [["mount", "--mkdir", "--rbind", str(path), park] for path, park in parked.items()]
    for top in set(closed.values()):
        script.append(["mount", "-t", "tmpfs", "-o", "mode=755", "none", str(top)])
    script += [["mount", "--mkdir", "--rbind", park, str(path)] for path, park in parked.items()]
    return script


def _first_closed(path: Path) -> Path | None:
    above = reversed(path.parents)
    return next((top for top in above if not top.stat().st_mode & stat.S_IXOTH), None)
