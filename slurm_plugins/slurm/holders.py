"""How a node books more memory for its cut jobs: by a gate, and by holders.

A gate is a reservation of the whole node. While it exists no job starts there, so the node's
unbooked memory is safe to use. A holder is a suspended job of root's, which keeps memory booked and
costs no core, so that the gate can open again. docs/design/growth.md has the reasons.
"""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.token import State, Token

# Also the holders' job name, and the start of each gate's name.
PARTITION = "slurmfit"
# A gate's duration. It is long, since no node can renew its gate while slurmctld is down.
GATE_MINUTES = 1440
# With SchedulerParameters=defer, no job starts at once.
HOLDER_TIMEOUT_S = 5
BUSY = re.compile(r"nodes are busy|Unable to allocate resources: (Connection )?[Tt]imed out")


class Holder(NamedTuple):
    """A job of root's that books memory on one node, for the cut jobs that have grown there."""

    job_id: int
    node: str
    memory_mb: int
    is_in_gate: bool = False
    is_suspended: bool = True

    @property
    def is_settled(self) -> bool:
        return self.is_suspended and not self.is_in_gate


class NodeMemory(NamedTuple):
    """What slurmctld says of one node's memory and cores."""

    total_mb: int
    unbooked_mb: int
    is_completing: bool
    has_free_core: bool
    """A holder needs one to start."""


class NodeCalls:
    """One node's calls to slurmctld. `before_call` is told how many messages each one takes."""

    def __init__(self, node: str, before_call: Callable[[int], None] = lambda count: None) -> None:
        self._node, self._gate = node, f"{PARTITION}-{node}"
        self._before_call = before_call

    def memory(self) -> NodeMemory:
        line = self._run(2, "scontrol", "--oneliner", "show", "node", self._node)
        values = commands.settings_in(line)
        if "RealMemory" not in values:
            raise SlurmError(f"slurmctld does not know the node {self._node}")
        total_mb = int(values["RealMemory"]) - int(values.get("MemSpecLimit", 0))
        unbooked_mb = max(total_mb - int(values["AllocMem"]), 0)
        has_free_core = int(values["CPUAlloc"]) < int(values.get("CPUEfctv") or values["CPUTot"])
        return NodeMemory(total_mb, unbooked_mb, "COMPLETING" in values["State"], has_free_core)

    def has_gate(self) -> bool:
        self._before_call(1)
        return self._node in all_gates()

    def close_gate(self) -> None:
        names = f"ReservationName={self._gate}", f"Nodes={self._node}", f"Users={os.geteuid()}"
        times = "StartTime=now", f"Duration={GATE_MINUTES}"
        self._run(
            1, "scontrol", "create", "reservation", *names, *times, "Flags=IGNORE_JOBS,OVERLAP"
        )

    def renew_gate(self) -> None:
        end = f"EndTime=now+{GATE_MINUTES}minutes"
        self._run(1, "scontrol", "update", f"ReservationName={self._gate}", end)

    def open_gate(self) -> None:
        self._run(1, "scontrol", "delete", f"ReservationName={self._gate}")

    def holders(self) -> list[Holder]:
        self._before_call(1)
        return [holder for holder in all_holders() if holder.node == self._node]

    def take_holder(self, memory_mb: int, minutes: float) -> Holder | None:
        """Starts a holder while the gate is closed. None if the node is too busy.

        `minutes` is its time limit, which the backfill scheduler plans with.
        """
        self._before_call(4)
        try:
            said = commands.run(
                *("salloc", "--no-shell", f"--immediate={HOLDER_TIMEOUT_S}", "--chdir=/"),
                *(f"--partition={PARTITION}", f"--job-name={PARTITION}", "--ntasks=1"),
                *(f"--reservation={self._gate}", f"--nodelist={self._node}", f"--mem={memory_mb}M"),
                f"--time={math.ceil(minutes) if minutes < math.inf else 'UNLIMITED'}",
                with_errors=True,
            )
        except SlurmError as error:
            if BUSY.search(str(error)):
                return None
            raise
        if not (granted := re.search(r"Granted job allocation (\d+)", said)):
            raise SlurmError(f"salloc named no job: {said.strip()}")
        return Holder(int(granted[1]), self._node, memory_mb, is_in_gate=True, is_suspended=False)

    def settle(self, holder: Holder) -> Holder:
        """Takes a new holder out of the gate. A second call suspends it, which frees its core."""
        if holder.is_in_gate:
            self._run(1, "scontrol", "update", f"JobId={holder.job_id}", "Reservation=")
            return holder._replace(is_in_gate=False)
        self._run(1, "scontrol", "suspend", str(holder.job_id))
        return holder._replace(is_suspended=True)

    def cancel(self, holder: Holder) -> None:
        self._run(1, "scancel", str(holder.job_id))

    def give_time_back(self, job: str, minutes: int) -> None:
        self._run(2, "scontrol", "update", f"JobId={job}", f"TimeLimit=+{minutes}")

    def _run(self, messages: int, *argv: str) -> str:
        self._before_call(messages)
        return commands.run(*argv)


def all_holders() -> list[Holder]:
    """Asking for one user's jobs spares slurmctld from packing the whole queue."""
    output = commands.run(
        *("squeue", "--all", "--noheader", "--noconvert", f"--user={_owner()}"),
        *("--states=RUNNING,SUSPENDED,CONFIGURING", f"--name={PARTITION}"),
        "--format=%P %A %N %m %T %v",
    )
    rows = (line.split() for line in output.splitlines() if line.startswith(f"{PARTITION} "))
    return [
        Holder(int(job_id), node, commands.megabytes(size), gate != "(null)", state == "SUSPENDED")
        for _, job_id, node, size, state, gate in rows
    ]


def all_gates() -> list[str]:
    """The nodes that have a gate."""
    output = commands.run("scontrol", "--oneliner", "show", "reservations")
    return re.findall(rf"(?m)^ReservationName={PARTITION}-(\S+) .* Nodes=\1 ", output)


def count_nodes() -> int:
    """The nodes in the largest partition, normally ours. That is far cheaper than listing nodes."""
    return max([1, *(int(one.get("TotalNodes", 0)) for one in commands.show_all("partitions"))])


def find_leftovers() -> tuple[list[Holder], list[str]]:
    """The holders on nodes where no cut job runs, and those of these nodes that have a gate."""
    holders, gates = all_holders(), all_gates()
    if not (holders or gates):
        return [], []
    rows = commands.squeue_rows(("NodeList", "admin_comment"), commands.ON_NODES)
    in_use = {row["NodeList"] for row in rows if _is_cut(Token.find(row["admin_comment"]))}
    idle_holders = [holder for holder in holders if holder.node not in in_use]
    return idle_holders, [node for node in gates if node not in in_use]


def remove_leftovers() -> list[str]:
    """Takes gates and holders off nodes where no cut job runs. Returns a line for each.

    A node's agent does that itself, unless it died with the node or was removed.
    """
    holders, gates = find_leftovers()
    done = []
    for holder in holders:
        NodeCalls(holder.node).cancel(holder)
        done.append(f"cancelled holder {holder.job_id}, since no cut job runs on {holder.node}")
    for node in gates:
        with suppress(SlurmError):  # its agent was quicker, or its holder has yet to go
            NodeCalls(node).open_gate()
            done.append(f"deleted the gate of {node}, since no cut job runs there")
    return done


def _is_cut(token: Token | None) -> bool:
    return token is not None and token.state in (State.CUT, State.OOM)


def _owner() -> int:
    """The holders' user: root, except in a sandbox that was started without root."""
    return os.geteuid() if os.stat("/").st_uid else 0
