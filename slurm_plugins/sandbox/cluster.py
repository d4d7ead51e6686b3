"""Starts, enters and stops the sandbox's daemons."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.sandbox.files import NODE_MB, PATH, ROOT, Accounts, Enforcement, lay_out
from slurm_plugins.sandbox.namespaces import Namespaces

PROGRAMS = ("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "sbatch", "ip", "unshare")
# The rest of the caller's environment stays outside, as it would on another machine.
PASSED_IN = ("LANG", "LC_ALL", "SFIT", "TERM", "TZ")
# Far longer than any daemon needs, so that an emulated machine gets there too.
PATIENCE_S = 300
MARKER = "etc/munge.key"

DATABASE = f"""--no-defaults --user=$USER --datadir={ROOT}/db --innodb-log-file-size=16M
    --innodb-flush-log-at-trx-commit=0 --innodb-file-per-table=0 --skip-name-resolve
    --tmpdir=/run/pids"""
NEW_DATABASE = f"[ -d {ROOT}/db/mysql ] || mariadb-install-db {DATABASE} --skip-test-db"
MARIADB = f"""mariadbd {DATABASE} --socket=/run/pids/db.sock --pid-file=/run/pids/db
    --bind-address=127.0.0.1 --skip-grant-tables --loose-innodb-snapshot-isolation=0"""
NODES_UP = "[ $(sinfo -h -N -p main -o %t | grep -cxE 'idle|mix|alloc') = 2 ]"
GUARDED = f"""until sfit status --json | grep -q '"unguarded_nodes": {{}}'; do
    [ $SECONDS -lt {PATIENCE_S} ] || exit 1; done"""
# Each one's command, and a test that passes once it is ready.
DAEMONS = {
    "munged": (f"munged -F -f --key-file={ROOT}/{MARKER} --pid-file=/run/pids/munge "
               "--seed-file=/run/pids/seed", "munge -n"),
    "mariadb": (MARIADB, ": </dev/tcp/127.0.0.1/3306"),
    "slurmdbd": ("slurmdbd -D", ": </dev/tcp/127.0.0.1/6819"),
    "slurmctld": ("slurmctld -D", ": </dev/tcp/127.0.0.1/6817"),
    "n1": ("slurmd -D -N n1", "true"),
    "n2": ("slurmd -D -N n2", NODES_UP),
    "sfit": ("sfit serve", "grep -q '00010000 .* /run/slurmfit/submit.sock' /proc/net/unix"),
    "agent": ("sfit-node agent", f"[ -e {ROOT}/spool/slurmfit/tiers ]"),
}  # fmt: skip
# As systemd would have it. 26.05 refuses a cgroup that has processes from outside the sandbox.
SYSTEM_SLICE = "/sys/fs/cgroup/system.slice"
IN_OWN_CGROUP = f"""sh -c 'own={SYSTEM_SLICE}/slurmd-{{node}}; mkdir -p $own;
    echo $$ >$own/cgroup.procs; exec {{command}}'"""
RUN_BY_SLURM_USER = ("slurmdbd", "slurmctld", "sfit")


class Sandbox:
    """One throw-away cluster, which lives in one folder."""

    def __init__(self, folder: Path, node_mb: int = NODE_MB) -> None:
        self.folder, self.node_mb = folder.resolve(), node_mb
        self.home = self.folder / "home"
        self.daemons = dict(DAEMONS)
        self.accounts = Accounts.of_caller()
        self.admin, self.user = self.accounts.admin, self.accounts.users[0]

    def up(self, *, stock: bool = False, enforcement: Enforcement = Enforcement.NONE) -> None:
        self._check_ready_to_start()
        if enforcement is Enforcement.CGROUPS and Path(SYSTEM_SLICE).exists():
            for node in ("n1", "n2"):
                command, is_ready = DAEMONS[node]
                self.daemons[node] = IN_OWN_CGROUP.format(node=node, command=command), is_ready
        umask = os.umask(0o022)
        try:
            lay_out(
                self.folder,
                self.accounts,
                stock=stock,
                enforcement=enforcement,
                node_mb=self.node_mb,
            )
            Namespaces.create(self.folder, hide_cgroups=enforcement is not Enforcement.CGROUPS)
            try:
                self._start_all(stock)
            except BaseException:
                self.down()
                raise
        finally:
            os.umask(umask)

    def down(self) -> bool:
        """Returns whether it was up."""
        namespaces = Namespaces.find(self.folder)
        if namespaces is None:
            return False
        try:
            with suppress(subprocess.TimeoutExpired):  # they only get a chance to save their state
                for daemon in ("slurmctld", "slurmdbd", "mariadb"):
                    self.stop(daemon, patience_s=5)
        finally:
            namespaces.destroy()
        return True

    def command(self, *argv: str, user: str, opened: bool = False) -> list[str]:
        """The command line that runs `argv` inside, as `user`, in the home folder."""
        namespaces = Namespaces.find(self.folder)
        if namespaces is None:
            raise SfitError(f"nothing is up in {self.folder}; start it with `sfit sandbox up`")
        drop = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        variables = {name: os.environ[name] for name in PASSED_IN if name in os.environ}
        variables |= {"PATH": PATH, "HOME": str(self.home), "USER": user}
        if (self.folder / "etc/slurmfit.toml").exists():
            variables["SFIT_CONFIG"] = f"{ROOT}/etc/slurmfit.toml"
        return [
            *namespaces.enter(opened=opened or user != self.admin),
            *(drop if user != self.admin else []),
            *("env", "--ignore-environment", f"--chdir={self.home}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *argv,
        ]

    def start(self, daemon: str) -> None:
        command, is_ready = self.daemons[daemon]
        user = self.accounts.slurm_user if daemon in RUN_BY_SLURM_USER else self.admin
        self._shell(
            f"""cd /
            setsid {" ".join(command.split())} >>{ROOT}/log/{daemon}.out 2>&1 &
            echo $! >/run/pids/{daemon}.pid
            until {is_ready}; do
                kill -0 $! && [ $SECONDS -lt {PATIENCE_S} ] || exit 1
                sleep 0.05
            done""",
            user,
            failure=f"{daemon} did not start; see {self.folder}/log/{daemon}.out",
        )

    def stop(self, daemon: str, signal: str = "TERM", patience_s: float = PATIENCE_S) -> None:
        pid = f"$(cat /run/pids/{daemon}.pid)"
        wait = f"while kill -0 {pid}; do sleep 0.05; done"
        self._shell(f"kill -{signal} {pid}; {wait}", timeout_s=patience_s)

    def _start_all(self, stock: bool) -> None:
        self._shell(" ".join(NEW_DATABASE.split()), failure="mariadb-install-db failed")
        for daemon in ("munged", "mariadb", "slurmdbd"):
            self.start(daemon)
        self._enrol_users()
        for daemon in ("slurmctld", "n1", "n2"):
            self.start(daemon)
        if not stock:
            self._shell(f"install -d -m 700 -o {self.accounts.slurm_user} /run/slurmfit")
            self.start("sfit")
            self.start("agent")
            self._shell(GUARDED, failure=f"no node has a plugin; see {self.folder}/log/agent.out")

    def _enrol_users(self) -> None:
        """sacct shows nothing to a user who has no association."""
        users = ",".join(self.accounts.users)
        entries = ("cluster sandbox", "account lab", f"user {users} account=lab")
        self._shell("; ".join(f"sacctmgr --immediate add {entry}" for entry in entries))

    def _check_ready_to_start(self) -> None:
        if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
            raise SfitError(f"the sandbox needs {', '.join(missing)}; `make setup` installs them")
        if Namespaces.find(self.folder):
            raise SfitError(f"{self.folder} is up already; `sfit sandbox down` stops it")
        present = {path.name for path in self.folder.glob("*")} - {"extra.conf", "etc", "home"}
        if present and not (self.folder / MARKER).exists():
            raise SfitError(f"{self.folder} holds other files; name a new or empty folder")

    def _shell(
        self, script: str, user: str = "", *, failure: str = "", timeout_s: float | None = None
    ) -> None:
        argv = self.command("bash", "-c", script, user=user or self.admin, opened=True)
        quiet = subprocess.DEVNULL
        status = subprocess.call(argv, stdin=quiet, stdout=quiet, stderr=quiet, timeout=timeout_s)
        if status and failure:
            raise SfitError(failure)
