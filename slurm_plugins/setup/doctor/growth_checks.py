"""Checks of what cut jobs need in order to grow: the partition, holders, and the nodes' kernels."""

import math
import os
from collections.abc import Iterator

from slurm_plugins.errors import SlurmError
from slurm_plugins.node.growth import probe
from slurm_plugins.setup.doctor.cluster_checks import ONLY_BY_CONSENT
from slurm_plugins.setup.doctor.probes import RECONFIGURE, Finding, HostProbes, note, ok, problem
from slurm_plugins.setup.install_plan import some_of
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.holders import PARTITION, find_leftovers
from slurm_plugins.slurm.hostlist import by_reason
from slurm_plugins.slurm.submit import dry_run

NEEDED = {
    "State": "UP", "RootOnly": "YES", "Default": "NO", "PriorityTier": "0", "PreemptMode": "OFF",
    "OverSubscribe": "NO", "MaxTime": "UNLIMITED", "QoS": "N/A",
}  # fmt: skip
IDLE_CORES = "a node starts no new job while one grows there"


def partition(probes: HostProbes) -> Iterator[Finding]:
    if probes.site.polls_memory:
        return
    settings = probes.partitions.get(PARTITION)
    fix = f"Run `sfit install` here, and {RECONFIGURE}."
    if not settings:
        yield problem(f"slurmctld has no partition {PARTITION}, so {IDLE_CORES}.", fix)
        return
    wrong = [f"{key}={settings.get(key)}" for key in NEEDED if settings.get(key) != NEEDED[key]]
    if wrong:
        fix = "Give it the line in etc/slurm.conf, above any PartitionName=DEFAULT line."
        yield problem(f"The partition {PARTITION} must not have {', '.join(wrong)}.", fix)
    elif int(settings["TotalNodes"]) < len(probes.site.nodes) and settings["Nodes"] != "ALL":
        says = f"The partition {PARTITION} lacks some nodes. There, {IDLE_CORES}."
        yield problem(says, f"Give it Nodes=ALL, and {RECONFIGURE}.")
    else:
        yield ok(f"The partition {PARTITION} is in place, for holders.")


def holders(probes: HostProbes) -> Iterator[Finding]:
    """A trial shows what Slurm refuses outright. It does not show limits that make a job wait."""
    if probes.site.polls_memory or PARTITION not in probes.partitions or os.geteuid():
        return
    trial = [f"--partition={PARTITION}", "--ntasks=1", "--mem=1M", "--time=UNLIMITED"]
    fix = "Give root an association and a default QOS that have no limits."
    if refusal := dry_run([*trial, "--output=/dev/null", "--wrap=true"], ""):
        cause = refusal.removeprefix("sbatch: error: ")
        yield problem(f"Slurm refuses root a holder ({cause}), so {IDLE_CORES}.", fix)
    elif _has_limits_on_root(probes):
        yield note(f"Root's jobs have limits on memory or time. At a limit, {IDLE_CORES}.", fix)
    else:
        yield ok("Root may run a holder, the job that books memory for jobs that grow.")


def leftovers(probes: HostProbes) -> Iterator[Finding]:
    if isinstance(probes.slurmctld, Exception):
        return
    idle_holders, gates = find_leftovers()
    names = [f"holder {one.job_id} on {one.node}" for one in idle_holders]
    names += [f"the gate of {node}" for node in gates]
    if names:
        says = f"These block memory or nodes, and no cut job needs them: {some_of(names)}."
        yield note(says, "An agent removes its own within seconds. If they stay, run `sfit sweep`.")
    else:
        yield ok("No holder or gate is left over (our jobs and reservations that book memory).")


def growth(probes: HostProbes) -> Iterator[Finding]:
    """Leaves out what the checks `enforcement` and `nodes` have reported already."""
    status = probes.status
    if probes.site.polls_memory:
        return
    stuck = status.get("no_growth_nodes", {})
    others = {node: why for node, why in stuck.items() if node not in status["unguarded_nodes"]}
    for why, nodes in by_reason(others).items():
        says = f"Jobs cannot grow on {some_of(nodes)} ({why}), {ONLY_BY_CONSENT} in its partitions."
        yield note(says, "Run `sfit doctor` there.")
    for why, nodes in by_reason(troubles := status.get("growth_troubles", {})).items():
        yield problem(f"On {some_of(nodes)}: {why}.", "See the journal of slurmfit-node there.")
    if not stuck and not troubles:
        yield ok("Cut jobs can grow on every node that is in use.")


def kernel(probes: HostProbes) -> Iterator[Finding]:
    running = probes.running
    limits_ram = running.value("ConstrainRAMSpace").lower() == "yes"
    if os.geteuid() or not (limits_ram and "cgroup" in running.value("TaskPlugin")):
        return
    if why := probe.why_not_held():
        says = f"Jobs cannot grow on this node: {why}. Only jobs that may be rerun are cut here."
        yield note(says, "Boot it with cgroup v2 and a newer kernel. Linux 6.1 passes.")
    else:
        yield ok("This kernel held a process at memory.high, so cut jobs can grow here.")


def _has_limits_on_root(probes: HostProbes) -> bool:
    limits = probes.site.limits
    if not limits.by_association:
        return False
    try:
        columns = "format=Account,DefaultQOS"
        rows = commands.run("sacctmgr", "-nP", "show", "associations", "users=root", columns)
    except SlurmError:  # the check `accounting` reports that
        return False
    pairs = (row.split("|") for row in rows.splitlines())
    found = (limits.tightest("root", account, [qos or "normal"]) for account, qos in pairs)
    return any(min(one.node_mb, one.job_mb, one.shared_mb, one.minutes) < math.inf for one in found)
