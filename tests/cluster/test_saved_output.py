"""Whatever form the real Slurm prints its jobs and nodes in, we read the same from it."""

import json

import pytest

from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.accounting.live import COLUMNS
from slurm_plugins.slurm.saved_site import SINFO_COMMAND, read_saved_site

KILLS = True  # so that one of the jobs runs out of memory
FORMAT = ",".join(COLUMNS)
WIDE = ",".join(f"{column}%200" for column in COLUMNS)
FACTS = ("submit", "start", "end", "user", "state", "cpus", "nodes", "name", "workdir")


@pytest.fixture(scope="module")
def synced(cluster):
    plain = cluster.script("plain.sh", "hog 100 2")
    cluster.run("mkdir", "a|b")
    ids = {
        cluster.sbatch("--mem=1500", "-J", "a|b;c", plain, "x | y"),
        cluster.sbatch("--mem=1500", "-J", "two\nlines", "--chdir=a|b", plain, "x\n# y\nz"),
        cluster.sbatch("--mem-per-cpu=333", "-N2", "-n4", "--wrap=srun hog 100 2"),
        cluster.sbatch("--mem=1500", "--array=1", plain) + "_1",
        cluster.sbatch("--mem=200", "--wrap=hog 400 9"),
    }
    for job_id in ids:
        cluster.learned(job_id)
    apart = "sfit", "--state=apart"  # where there are no reports of the agent's
    cluster.root(*apart, "sync")
    jobs = map(json.loads, cluster.root(*apart, "history", "--json").split("\n"))
    return {job["job_id"]: job for job in jobs}


@pytest.mark.parametrize(
    ("options", "time_format", "columns", "rounding_mb"),
    [
        (["-P", "-o", FORMAT], "%s", None, 0),
        (["-p", "-o", FORMAT, "--noconvert"], "standard", None, 0),
        (["-nP", "-o", FORMAT, "--units=M"], "%d.%m.%Y %T", FORMAT, 0.1),
        (["-P", "-o", FORMAT, "--units=G", "--delimiter=;"], "%F_%H-%M-%S", None, 30),
        (["-P", "-o", "ALL", "--delimiter=<SEP>"], "standard", None, 0),
        (["-P", "-o", "ALL"], "standard", None, 0),
        (["-o", WIDE], "standard", None, 0),
        (["-n", "-o", WIDE], "standard", WIDE, 0),
        (["--json"], "standard", None, 0),
    ],
)
def test_each_form(cluster, synced, tmp_path, options, time_format, columns, rounding_mb):
    sacct = ["env", f"SLURM_TIME_FORMAT={time_format}", "sacct", "-aD", "-S", "now-1hours"]
    path = tmp_path / "jobs.txt"
    path.write_text(cluster.call(*sacct, *options, user="root").stdout)
    file = SavedFile(str(path), columns)
    jobs = {attempt.job.job_id: attempt.job for attempt in file.attempts() if attempt.settled}
    assert (jobs.keys(), file.remarks.skipped) == (synced.keys(), 0)
    for job_id, job in jobs.items():
        live = synced[job_id]
        assert [getattr(job, fact) for fact in FACTS] == [live[fact] for fact in FACTS]
        assert job.out_of_memory == live["out_of_memory"]
        assert (job.cpu_s or 0) == pytest.approx(live["cpu_s"] or 0, abs=0.01)
        assert job.req_mem_mb == pytest.approx(live["req_mem_mb"], abs=rounding_mb + 0.01)
        assert job.peak_mem_mb == pytest.approx(live["peak_mem_mb"], abs=rounding_mb + 0.01)


@pytest.mark.parametrize(
    "command",
    [
        SINFO_COMMAND.partition(">")[0],
        f"{SINFO_COMMAND.partition('>')[0]}; scontrol show config",
        "sinfo -ao %all",
        "sinfo -aNO NodeList,Partition,CPUsState,Memory,Gres:60",
        "scontrol show nodes",
        "scontrol -o show nodes; scontrol show partitions; scontrol show config",
        "cat /etc/slurm/slurm.conf",
    ],
)
def test_each_form_of_the_nodes(cluster, tmp_path, command):
    (tmp_path / "nodes").write_text(cluster.run("sh", "-c", command))
    site = read_saved_site([tmp_path / "nodes"], pytest.fail)
    assert {
        name: (node.kind.cpus, node.kind.memory_mb, dict(node.kind.gpus), set(node.partitions))
        for name, node in site.nodes.items()
    } == {
        "n1": (16, 16000, {"a100_40gb": 2}, {"main"}),
        "n2": (16, 16000, {"a100_80gb": 2}, {"main", "big"}),
    }


def test_replay_with_no_file_asks_this_cluster(cluster, synced):
    report = json.loads(cluster.run("sfit", "replay", "--days=2", "--json"))
    assert (report["jobs"], report["queue"]["jobs"]) == (len(synced), len(synced))
    assert (report["nodes"]["source"], report["nodes"]["count"]) == ("given", 2)
    assert report["left_alone"]["cannot_grow"] >= 3  # since this cluster has OverMemoryKill
