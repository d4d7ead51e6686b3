"""What a plain sbatch is given."""

import re
import shutil

import pytest

from tests.cluster.harness import ASKED_MB, FLOOR_MB, until

EXTRA_CONF = """
PartitionName=pernode Nodes=n1,n2 DefMemPerNode=3000
PartitionName=capped Nodes=n1,n2 MaxMemPerCPU=500 DefMemPerCPU=500
PartitionName=whole Nodes=n1,n2 OverSubscribe=EXCLUSIVE
PartitionName=gpus Nodes=n1,n2 DefMemPerGPU=2000
AccountingStorageEnforce=limits
ScronParameters=enable
"""
MEM = f"--mem={ASKED_MB}"
SHOW = 'hog 20 2; srun env | grep ^SLURM_MEM_PER_; echo "$@"'
SCRIPTS = {
    "known.sh": SHOW,
    "directive.sh": f"#SBATCH --mem=4G\n{SHOW}",
    "large.sh": "hog 400 2",
    "wide.sh": "#SBATCH -c4\nhog 400 2",
    "off.sh": f"#SFIT off\n{SHOW}",
}


@pytest.fixture(scope="module", autouse=True)
def taught(cluster):
    for name, body in SCRIPTS.items():
        cluster.script(name, body)
    others = ([MEM, name] for name in ("off.sh", "large.sh", "known.sh"))
    cluster.teach(*others, ["wide.sh"], ["directive.sh"])


def request(cluster, job_id):
    """With --mem-per-gpu, later releases show no MinMemory beside MemPerTres."""
    shown = cluster.root("scontrol", "show", "job", job_id)
    sizes = re.findall(r"(?:MinMemoryNode|MinMemoryCPU|MemPerTres)=\S+", shown)
    assert sizes
    return " ".join(sizes)


@pytest.mark.parametrize(
    ("argv", "field", "seen"),
    [
        ([MEM, "known.sh"], "MinMemoryNode", f"SLURM_MEM_PER_NODE={ASKED_MB}"),
        (["directive.sh"], "MinMemoryNode", "SLURM_MEM_PER_NODE=4096"),
        (["--mem-per-cpu=900", "known.sh"], "MinMemoryCPU", "SLURM_MEM_PER_CPU=900"),
        (["known.sh"], "MinMemoryCPU", "SLURM_MEM_PER_CPU=1000"),
        (["--partition=pernode", "known.sh"], "MinMemoryNode", "SLURM_MEM_PER_NODE=3000"),
    ],
)
def test_a_cut_keeps_the_form_of_the_request_or_of_the_default(cluster, argv, field, seen):
    job_id = cluster.sbatch(*argv)
    assert cluster.finish(job_id) == "COMPLETED"
    assert request(cluster, job_id) == f"{field}={FLOOR_MB}M"
    assert cluster.output(job_id).split() == [seen]


def test_the_size_follows_the_peak_and_is_shared_among_the_cpus(cluster):
    node_mb = cluster.memory(cluster.sbatch("--hold", MEM, "large.sh"))
    assert 400 < node_mb < 600
    job_id = cluster.sbatch("--hold", "wide.sh")
    assert request(cluster, job_id).startswith("MinMemoryCPU")
    assert 400 < 4 * cluster.memory(job_id) < 600
    assert cluster.show(job_id, "NumCPUs") == "4"


@pytest.mark.parametrize(("asked_mb", "name"), [(100, "known.sh"), (300, "large.sh")])
def test_no_job_gets_more_than_it_asked(cluster, asked_mb, name):
    assert cluster.memory(cluster.sbatch("--hold", f"--mem={asked_mb}", name)) == asked_mb


def test_history_is_of_one_user_script_and_arguments(cluster):
    new = cluster.script("new.sh", "echo never seen")
    assert cluster.memory(cluster.sbatch("--hold", MEM, new)) == ASKED_MB
    assert cluster.memory(cluster.sbatch("--hold", MEM, "known.sh", "--size=9")) == ASKED_MB
    assert cluster.memory(cluster.sbatch("--hold", MEM, "known.sh", user="user2")) == ASKED_MB


LEFT_ALONE = [
    ("several_nodes", [MEM, "-N2", "known.sh"]),
    ("several_nodes", [MEM, "-n17", "known.sh"]),
    ("kills_unseen", [MEM, "-N2", "--requeue", "known.sh"]),
    ("deadline", [MEM, "--time=5", "--dead", "now+1day", "--export=NONE", "known.sh"]),
    ("exclusive", [MEM, "--exclusive", "known.sh"]),
    ("all_memory", ["--mem=0", "known.sh"]),
    ("opted_out", [MEM, "off.sh"]),
    ("opted_out", [MEM, "--export=ALL,SFIT=off", "known.sh"]),
    ("above_max_mem_per_cpu", [MEM, "-p", "capped", "known.sh"]),
    ("whole_node_partition", [MEM, "-p", "whole", "known.sh"]),
    ("default_per_gpu", ["-p", "gpus", "--gres=gpu:1", "known.sh"]),
    ("several_defaults", ["-p", "main,pernode", "known.sh"]),
    ("heterogeneous", [MEM, ":", MEM, "known.sh"]),
]


@pytest.mark.parametrize(("reason", "argv"), LEFT_ALONE)
def test_left_alone_with_a_recorded_reason(cluster, reason, argv):
    job_id = cluster.sbatch("--hold", *argv)
    as_stock = cluster.sbatch("--hold", *argv, SFIT="off")
    assert request(cluster, job_id) == request(cluster, as_stock)
    assert cluster.show(job_id, "NumCPUs") == cluster.show(as_stock, "NumCPUs")
    explained = cluster.explain(job_id)
    assert (explained["action"], explained["reason"]) == ("left", reason)


def test_a_job_that_could_not_be_rerun_is_cut_to_grow(cluster):
    for option in ("--no-requeue", "--open-mode=truncate", "--export=NONE"):
        job_id = cluster.sbatch("--hold", MEM, option, "known.sh")
        assert cluster.memory(job_id) == FLOOR_MB
        assert ",grow=1" in cluster.show(job_id, "admin_comment")


def test_a_job_in_a_reservation_is_left_alone_and_no_default_is_guessed_for_it(cluster):
    when = "StartTime=now+1day", "Duration=5"
    where = "PartitionName=pernode", "Nodes=n2", "Users=user1"
    cluster.root("scontrol", "create", "reservation", "ReservationName=course", *when, *where)
    job_id = cluster.sbatch("--hold", "--reservation=course", "--time=1", "known.sh")
    explained = cluster.explain(job_id)
    assert (explained["reason"], explained["asked_mb"]) == ("reservation", None)
    cluster.run("scancel", job_id)
    cluster.root("scontrol", "delete", "ReservationName=course")


def test_the_variable_opts_out(cluster):
    job_id = cluster.sbatch("--hold", MEM, "known.sh", SFIT="off")
    assert cluster.memory(job_id) == ASKED_MB
    assert cluster.explain(job_id)["reason"] == "opted_out"


@pytest.mark.parametrize("command", ["srun", "salloc"])
def test_interactive_jobs_are_left_alone(cluster, command):
    job_id = cluster.run(command, MEM, "printenv", "SLURM_JOB_ID")
    assert cluster.memory(job_id) == ASKED_MB
    assert cluster.explain(job_id)["reason"] == "interactive"


@pytest.mark.skipif(not shutil.which("scrontab"), reason="Debian 12's Slurm has no scrontab")
def test_scrontab_jobs_are_left_alone(cluster):
    (cluster.home / "crontab").write_text(f"#SCRON {MEM}\n0 0 1 1 * ./known.sh\n")
    cluster.run("scrontab", "crontab")
    job_id = cluster.run("squeue", "-h", "-o", "%i", "--name=./known.sh")
    assert cluster.explain(job_id)["reason"] == "scrontab"


@pytest.mark.parametrize("options", [["--mem=999G"], ["--mem-per-cpu=20G"]])
def test_a_request_that_could_never_run_is_still_refused(cluster, options):
    refused = cluster.call("sbatch", *options, "known.sh")
    assert "Requested node configuration is not available" in refused.stderr
    predicted = cluster.predict(*options, "known.sh")
    assert predicted["reason"] == "never_fits"
    assert predicted["refused"]


def test_a_cut_is_no_way_round_a_qos_limit(cluster):
    cluster.root("sacctmgr", "-i", "add", "qos", "small", "MaxTRESPerJob=mem=900")
    cluster.root("sacctmgr", "-i", "modify", "user", "user1", "set", "qos+=small")
    with cluster.stopped("sfit"):
        until(lambda: "QOS=small" in cluster.root("scontrol", "show", "assoc_mgr", "flags=qos"))
    assert cluster.predict("--qos=small", MEM, "known.sh")["reason"] == "never_fits"
    assert cluster.predict("--qos=small", "--mem=800", "known.sh")["given_mb"] == FLOOR_MB

    # Nor is moving a job that is already cut. It waits, as it would on stock Slurm.
    job_id = cluster.sbatch("--hold", MEM, "known.sh")
    assert cluster.memory(job_id) == FLOOR_MB
    cluster.run("scontrol", "update", f"JobId={job_id}", "QOS=small")
    until(lambda: "state=open" in cluster.show(job_id, "admin_comment"), 20)
    cluster.run("scontrol", "release", job_id)
    until(lambda: cluster.show(job_id, "Reason") == "QOSMaxMemoryPerJob", 20)


def test_a_program_that_parses_the_job_id_sees_nothing_else(cluster):
    said = cluster.run("sh", "-c", f"sbatch --hold --parsable {MEM} known.sh 2>&1")
    assert said.isdigit()
    assert cluster.memory(said) == FLOOR_MB


def at_a_terminal(cluster, *argv):
    """Returns the job's id, and what else sbatch said."""
    code = "import pty, sys; pty.spawn(sys.argv[1:])"
    *said, last = cluster.run("python3", "-c", code, "sbatch", "--hold", *argv).splitlines()
    assert not re.search(r"job\s+\d", "\n".join(said), re.IGNORECASE)
    return last.split()[-1], "\n".join(said)


def test_modes_and_the_floor(cluster):
    job_id, said = at_a_terminal(cluster, MEM, "known.sh")
    assert f"cut --mem={ASKED_MB}M to --mem={FLOOR_MB}M" in said
    job_id, said = at_a_terminal(cluster, MEM, "-N1-2", "known.sh")
    assert f"suggest --mem={FLOOR_MB}M" in said

    for mode in ("advise", "observe"):
        cluster.configure(mode=mode)
        job_id, said = at_a_terminal(cluster, MEM, "known.sh")
        assert (f"suggest --mem={FLOOR_MB}M" in said) if mode == "advise" else not said
        assert cluster.memory(job_id) == ASKED_MB
        assert cluster.explain(job_id)["safe_mb"] == FLOOR_MB

    cluster.configure(mode="enforce", floor_mb=600)
    assert cluster.memory(cluster.sbatch("--hold", MEM, "known.sh")) == 600
    cluster.configure(floor_mb=FLOOR_MB)


def test_predict_and_explain_say_what_was_asked_what_was_given_and_why(cluster):
    queued = cluster.root("squeue", "-h", "-o", "%i", "-t", "all")
    predicted = cluster.run("sfit", "predict", "directive.sh")
    assert cluster.root("squeue", "-h", "-o", "%i", "-t", "all").count("\n") <= queued.count("\n")
    assert predicted.startswith(f"Asked:   --mem=4096M\nBooked:  --mem={FLOOR_MB}M; it may grow")
    assert "steady runs" in predicted
    explained = cluster.run("sfit", "explain", cluster.sbatch("--hold", "directive.sh"))
    assert explained.startswith(predicted)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["predict", "missing.sh"], "missing.sh"),
        (["predict", "--mem=lots", "known.sh"], "--mem"),
        (["explain", "99999"], "you have no job 99999"),
        (["explain", "1; reboot"], "is not a job id"),
    ],
)
def test_a_mistake_gets_one_line(cluster, argv, cause):
    done = cluster.call("sfit", *argv)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
