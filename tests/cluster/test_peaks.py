"""What the agent measures reaches the history, and nobody else's word does."""

import base64
import gzip
import json
import random
import sys
import time

import pytest

from slurm_plugins.controller.learner import REPORT_LAG_S
from tests.cluster.harness import ASKED_MB, CGROUPS, FLOOR_MB, until

MEM = f"--mem={ASKED_MB}"
AGENTS = ("kernel", "sampled") if CGROUPS else ("proc",)


def peak_of(cluster, job_id):
    (job,) = cluster.learned(job_id)
    return job["peak_mem_mb"], job["peak_source"]


def test_the_fullest_node_is_learned_with_its_source(cluster):
    """Slurm's own figures would give an upper bound of 400 MB."""
    task = "hog $((SLURM_PROCID % 2 ? 50 : 200 - 50 * SLURM_PROCID)) 5"
    job_id = cluster.sbatch(MEM, "-N2", "--ntasks-per-node=2", f"--wrap=srun sh -c '{task}'")
    array = cluster.sbatch(MEM, "--array=1-2", "--wrap=hog ${SLURM_ARRAY_TASK_ID}00 2")
    for name, expected_mb in ((job_id, 250), (f"{array}_1", 100), (f"{array}_2", 200)):
        peak_mb, source = peak_of(cluster, name)
        assert peak_mb == pytest.approx(expected_mb + 15, abs=17)
        assert source in AGENTS


def test_a_spike_between_samples_is_not_lost(cluster):
    job_id = cluster.sbatch(MEM, "--acctg-freq=task=1", "--wrap=sleep 1.3; hog 150 0; sleep 1")
    assert peak_of(cluster, job_id)[0] == pytest.approx(155, abs=15)


def test_a_report_outlives_an_outage_of_the_service_and_of_the_agent(cluster):
    with cluster.stopped("sfit", "KILL"):
        job_id = cluster.sbatch(MEM, "--wrap=hog 120 2")
        until(lambda: any((cluster.folder / "spool/slurmfit/outbox").iterdir()))
        cluster.attempts(job_id)
        cluster.stop("agent", "KILL")
        cluster.root("sfit", "sync")
        (synced := cluster.state_dir / "sync.json").unlink()
    until(synced.exists)  # the service has read accounting
    assert job_id not in {job["job_id"] for job in cluster.history()}
    cluster.start("agent")
    peak_mb, source = peak_of(cluster, job_id)
    assert source in AGENTS
    assert peak_mb == pytest.approx(125, abs=15)


def test_long_reports_and_names_hold_up_no_other_report(cluster):
    """Each kind alone is more than one message can carry."""
    spool = cluster.folder / "spool/slurmfit"
    with cluster.stopped("sfit", "KILL"):
        first = cluster.sbatch(MEM, "--wrap=hog 120 2")
        (report,) = until(lambda: [*(spool / "outbox").glob(f"*.{first}")])
        for number, size in enumerate([100_000, *[5000] * 20]):
            padded = json.loads(report.read_text())
            padded["report"]["padding"] = "x" * size
            report.with_name(f"0.{number}").write_text(json.dumps(padded))
        marks = [spool / f"written/{900_000 + number}.0.n1" for number in range(80)]
        for mark in marks:
            mark.write_text(json.dumps({"uid": 64102, "job_id": mark.stem, "job_name": "x" * 1000}))
    assert peak_of(cluster, first)[1] in AGENTS
    for mark in marks:
        mark.unlink(missing_ok=True)


def test_a_stall_of_the_service_is_not_taken_for_a_nodes_slow_clock(cluster):
    job_id = cluster.sbatch("--hold", MEM, "--wrap=hog 120 2")
    cluster.root("sh", "-c", "kill -STOP $(cat /run/pids/sfit.pid)")
    try:
        cluster.run("scontrol", "release", job_id)
        until(lambda: any((cluster.folder / "spool/slurmfit/outbox").iterdir()))
        time.sleep(6)  # the stall itself
    finally:
        cluster.root("sh", "-c", "kill -CONT $(cat /run/pids/sfit.pid)")
    assert peak_of(cluster, job_id)[1] in AGENTS


def test_a_user_cannot_report_a_peak(cluster):
    program = (
        "from slurm_plugins import api\n"
        "api.ask(api.Endpoint(), {'node': {'sent': 0, 'plugins': {'n1': 'broken'}}})"
    )
    assert "only root and slurm" in cluster.call(sys.executable, "-c", program).stderr
    assert cluster.call("touch", "/run/sandbox/spool/slurmfit/steps/1.1").returncode
    assert cluster.status()["unguarded_nodes"] == {}


def test_a_ten_times_larger_input_is_not_cut_to_the_old_size(cluster):
    lines = b"".join(b"%039d\n" % random.getrandbits(120) for _ in range(400_000))
    (cluster.home / "table.txt").write_bytes(lines)
    sort = 'LC_ALL=C sort -S 2G --parallel=1 "$TABLE"'
    body = f"TABLE=table.txt\n{sort} | (read -r _; sleep 1; cat >sorted.txt)"  # to hold its peak
    options = "--mem=2000", cluster.script("sort.sh", body)
    cluster.teach(options)
    assert cluster.predict(*options)["given_mb"] == FLOOR_MB

    (cluster.home / "table.txt").write_bytes(10 * lines)
    job_id = cluster.sbatch(*options)
    assert cluster.attempts(job_id) == ["COMPLETED"]
    (job,) = cluster.learned(job_id)
    assert job["input_bytes"] == 10 * len(lines)
    assert FLOOR_MB < job["peak_mem_mb"] < cluster.explain(job_id)["given_mb"]


@pytest.mark.parametrize(
    ("arguments", "body", "size"),
    [
        (["in/a.fq", "in/a.fq"], "", 1000),
        (["--reads=in/a.fq", "-o", "in/b.fq"], "", 1000),
        (["a"], 'cat "in/${1}.fq" >in/b.fq  # in/c.fq', 1000),
        ([], "cd in; cat *.fq", 111_000),
        ([], "cat in/$SLURM_ARRAY_TASK_ID.fq", 100_000),
        ([], "cat many/*.fq", 2000 * 7),
        pytest.param([], f"cat i?{'/a' * 1000}/b* i[n]/*.fq", None, id="directory patterns"),
        ([], "cat closed/d.fq in/ pipe.fq", None),
    ],
)
def test_the_files_that_a_job_names_are_found_with_its_users_rights(cluster, arguments, body, size):
    if not (cluster.home / "in").exists():
        sizes = "truncate -s 1000 a.fq; truncate -s 10000 b.fq; truncate -s 100000 c.fq"
        cluster.run("sh", "-c", f"mkfifo pipe.fq; mkdir in; cd in; {sizes}")
        cluster.run("bash", "-c", "mkdir many; truncate -s 7 many/{1..2000}.fq")
        cluster.root("sh", "-c", "mkdir -m 700 closed; truncate -s 5 closed/d.fq")
    assert cluster.predict(cluster.script("names.sh", body), *arguments)["input_bytes"] == size


def test_no_job_is_cut_while_a_node_has_no_plugin(cluster):
    cluster.teach([MEM, cluster.script("guarded.sh", "hog 20 1")])
    waiting = cluster.sbatch("--hold", MEM, "guarded.sh")
    assert cluster.memory(waiting) == FLOOR_MB
    plugin = cluster.folder / "opt/libexec/slurmfit.so"
    built = plugin.read_bytes()

    def replace_plugin(content):
        plugin.unlink()
        plugin.write_bytes(content)

    head, mark, tail = built.partition(b"slurmfit built for 0x1")
    replace_plugin(head + mark[:-1] + b"0" + tail)
    until(lambda: "another release" in cluster.status()["unguarded_nodes"].get("n1", ""))
    assert cluster.predict(MEM, "guarded.sh")["reason"] == "unguarded"
    until(lambda: cluster.memory(waiting) == ASKED_MB)

    replace_plugin(b"")
    with cluster.stopped("n1"):
        (log := cluster.folder / "log/slurmd-n1.log").write_text("")
    until(lambda: "slurmd started" in log.read_text())
    replace_plugin(built)
    until(lambda: list(cluster.status()["unguarded_nodes"]) == ["n1"])
    assert cluster.predict(MEM, "--partition=big", "guarded.sh")["action"] == "cut"

    with cluster.stopped("n1"):
        pass
    until(lambda: cluster.memory(waiting) == FLOOR_MB)


def test_without_the_agent_jobstats_is_read_and_left_as_it_is(cluster):
    summary = {"nodes": {"n1": {"used_memory": 700 << 20, "gpu_used_memory": {"0": 9 << 30}}}}
    record = "JS1:" + base64.b64encode(gzip.compress(json.dumps(summary).encode())).decode()
    pulse = cluster.folder / "spool/slurmfit/pulse"
    with cluster.stopped("agent"):
        pulse.unlink()
        plain, noted = (cluster.sbatch("--hold", MEM, "--wrap=hog 50 3") for _ in range(2))
        cluster.root("scontrol", "update", f"JobId={noted}", f"AdminComment={record}")
        cluster.run("scontrol", "release", f"{plain},{noted}")
        cluster.attempts(plain), cluster.attempts(noted)
        time.sleep(REPORT_LAG_S)  # or the service would wait a minute for the next status
    assert peak_of(cluster, noted) == (700, "jobstats")
    assert cluster.learned(noted)[0]["peak_vram_mb"] == 9216
    assert record in cluster.root("sacct", "-nXP", "-o", "AdminComment", "-j", noted)
    (attempt,) = cluster.explain(plain)["attempts"]
    assert attempt["peak_source"].startswith("sacct")
