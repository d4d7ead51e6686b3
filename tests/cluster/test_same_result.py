"""A cut job leaves the files and the exit status that it would have left uncut, in one attempt.

Each script would notice a rerun, or a lower limit. It runs twice, in two folders: once with
SFIT=off, and once cut to 256 MB, which TOOL outgrows.
"""

import os
import re
import shutil
import sys
from importlib.util import find_spec

import pytest

from tests.cluster.harness import FLOOR_MB, SLOWDOWN

TOOL = "#!/bin/sh\necho one; take plain 330; echo three\n"
JAVA = """
class Heap {
    public static void main(String[] arguments) {
        byte[][] blocks = new byte[300][];
        for (int i = 0; i < blocks.length; i++) blocks[i] = new byte[1 << 20];
        System.out.println(Runtime.getRuntime().maxMemory() >> 20);
    }
}
"""
DASK = """
from distributed import Client, LocalCluster

if __name__ == "__main__":
    with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        print([worker.memory_manager.memory_limit for worker in cluster.workers.values()])
        with Client(cluster) as client:
            print(client.submit(lambda: len(b"x" * (300 << 20))).result())
"""
# As Nextflow lays a task out: a wrapper that links the inputs, and whose trap gives the verdict.
NEXTFLOW_TASK = """#SBATCH -J nf-ALIGN_(sample1)
#SBATCH -o .command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -t 10
set -eu
on_exit() { printf $? >.exitcode; }
trap on_exit EXIT
trap 'kill $task' TERM INT USR2
touch .command.begin
ln -s a input
bash -ue .command.sh >.command.out 2>.command.err & task=$!
wait $task"""
SEES = "echo ${SLURM_MEM_PER_NODE-} ${SLURM_MEM_PER_CPU-} ${SLURM_MEM_PER_GPU-} $(ulimit -Hm)"
FILES = {
    "a": "a\n",
    "b": "b\n",
    "Heap.java": JAVA,
    "work.py": DASK,
    ".command.sh": "mkdir results; cat input >>results/out; TOOL >>results/out\n",
    "submits.sh": "sbatch --quiet --wait --mem=$SLURM_MEM_PER_NODE -o child.log sees.sh\n",
    "step.sh": "srun --mem=1G TOOL\n",
    "sees.sh": f"#!/bin/bash\n{SEES} | tee -a seen\n",
}
SCRIPTS = {
    "removes-its-inputs": "cat a b >merged; rm a b; TOOL",
    "skips-if-begun": "[ -s out ] || TOOL >out",
    "appends": "TOOL >>out",
    "takes-a-lock": "[ -e lock ] && exit 0; touch lock; trap 'rm lock' EXIT; TOOL >out",
    "moves-inputs-away": "echo head >rows; mkdir -p done\n"
    "for f in a b; do cat $f >>rows; mv $f done; TOOL; done",
    "submits-a-job": "sh submits.sh; TOOL",
    "makes-its-folder": "set -e; mkdir run; TOOL",
    "truncates-its-output": "#SBATCH --open-mode=truncate\nTOOL",
    "fails-by-itself": "TOOL; exit 3",
    "nextflow-task": NEXTFLOW_TASK,
    "limits-itself": "ulimit -v $(((SLURM_MEM_PER_NODE - 2048) * 1024)); TOOL",
    "step-in-a-called-script": "sh step.sh",
    # Slurm may free a step's cores after its srun has returned, and the next srun would say so.
    "steps": "ended() { while squeue -hs -j$SLURM_JOB_ID -o%i | grep -q '[.][0-9]'; do sleep 0.1\n"
    "done; }; bash sees.sh; srun bash sees.sh; ended; srun --mem 777 -n1 bash sees.sh --mem=5\n"
    "ended; srun --mem-per-cpu=1g -- bash sees.sh; ended; srun --mem=0 bash sees.sh; ended\n"
    "env -i PATH=$PATH SLURM_JOB_ID=$SLURM_JOB_ID srun --mem=3G bash sees.sh\n"
    "srun --mem=4097 true 2>/dev/null; echo $?; (ulimit -m 1000; ulimit -m)",
    # Two of these steps would just fit in the booking if their share of it were rounded down.
    "steps-in-turn": "#SBATCH -n2\nfor _ in 1 2; do\n"
    "srun -Q -n1 --exact --mem=2049 sh -c 'mkdir turn && sleep 1 && rmdir turn' & done; wait",
    "steps-at-once": "#SBATCH -n4\nfor i in 1 2 3 4; do srun -n1 --exact --mem=1G sh -c "
    '"touch $i.up; until [ \\$(ls *.up | wc -l) = 4 ]; do sleep 0.2; done" & done; wait',
    "per-cpu": "#SBATCH -n2 --mem-per-cpu=2001\nbash sees.sh; srun -n1 bash sees.sh; srun -n1 TOOL",
    "per-gpu": "#SBATCH --gpus=1 --mem-per-gpu=3000\nbash sees.sh; srun bash sees.sh; srun TOOL",
    "java-heap-from-variable": "java -Xmx$((SLURM_MEM_PER_NODE - 2048))m Heap.java",
    "java-default-heap": "java Heap.java",
    "dask": f"{sys.executable} work.py 2>/dev/null",
}
MISSING = {"java": not shutil.which("java", path="/usr/bin"), "dask": not find_spec("distributed")}
# A few at a time, or an emulated machine's srun times out.
AT_ONCE = 1 if SLOWDOWN > 1 else 6


@pytest.fixture(scope="module")
def pairs(cluster, nodes):
    """Gives the ids of a script's uncut and cut run, and starts the next few meanwhile."""
    (cluster.folder / "opt/bin/TOOL").write_text(TOOL)
    (cluster.folder / "opt/bin/TOOL").chmod(0o755)
    submitted = {}

    def pair(name):
        names = list(SCRIPTS)
        for one in names[names.index(name) :][:AT_ONCE]:
            if one not in submitted and not MISSING.get(one.partition("-")[0]):
                submitted[one] = [submit(cluster, one, way) for way in ("off", "on")]
        return submitted[name]

    return pair


def submit(cluster, name, way):
    folder = cluster.home / f"{name}-{way}"
    folder.mkdir()
    memory = "" if "#SBATCH" in SCRIPTS[name] and "mem-per" in SCRIPTS[name] else "#SBATCH --mem=4G"
    script = f"#!/bin/bash\n#SBATCH -o log\n{memory}\n{SCRIPTS[name]}\n"
    for file, text in (FILES | {"job.sh": script, "log": "from an earlier job\n"}).items():
        (folder / file).write_text(text)
    for path in (folder, *folder.iterdir()):
        os.chown(path, cluster.accounts.uids["user1"], -1)
    return cluster.sbatch(f"--chdir={folder}", folder / "job.sh", SFIT=way)


def files_in(folder):
    """Less the line on a wait, which a machine that is busy with other tests can cause."""
    return {
        str(path.relative_to(folder)): re.sub(
            r"slurmfit: this job waited.*\n", "", path.read_text()
        )
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_cut_job_leaves_what_the_uncut_one_does(cluster, pairs, name):
    if MISSING.get(name.partition("-")[0]):
        pytest.skip("the program is not installed")
    uncut, cut = pairs(name)
    state = "FAILED" if name == "fails-by-itself" else "COMPLETED"
    assert cluster.finish(uncut) == cluster.finish(cut) == state
    assert re.search(r"state=cut,.*grow=1", cluster.show(cut, "admin_comment"))
    assert cluster.show(cut, "exit_code", "RestartCnt") == [cluster.show(uncut, "exit_code"), "0"]
    assert files_in(cluster.home / f"{name}-on") == files_in(cluster.home / f"{name}-off")


def test_an_outside_step_may_ask_for_the_jobs_request(cluster, nodes):
    job_id = nodes.cut("echo ready; sleep 1000", mb=2000)
    nodes.printed(job_id, "ready")
    srun = "srun", f"--jobid={job_id}", "--overlap"
    assert cluster.run(*srun, "--mem=1500", "bash", "-c", "ulimit -m") == str(1500 * 1024)
    assert cluster.call(*srun, "--mem=2001", "true").returncode
    assert cluster.memory(job_id) == FLOOR_MB
    cluster.run("scancel", job_id)


def test_opting_out_works_for_a_job_that_exports_no_variables(cluster, nodes):
    assert cluster.memory(nodes.uncut(":", 2000, "--hold", "--export=NONE")) == 2000


def test_the_output_of_a_job_that_is_left_alone_is_still_overwritten(cluster, nodes):
    for _ in range(2):
        nodes.completed(nodes.uncut("echo x", 100, "--output=twice"))
    assert (cluster.home / "twice").read_text() == "x\n"


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("PreemptMode=GANG", "cannot_grow"), ("VSizeFactor=110", "vsize_factor")],
)
def test_no_job_is_cut_at_a_site_where_that_could_change_it(cluster, nodes, setting, reason):
    """These come last, as the settings stay."""
    with (cluster.folder / "etc/slurm.conf").open("a") as conf:
        conf.write(f"{setting}\n")
    with cluster.stopped("sfit"), cluster.stopped("n1"), cluster.stopped("slurmctld"):
        pass
    job_id = cluster.sbatch("--mem=4G", "-wn1", "--wrap=dd if=/etc/passwd of=/dev/null bs=1G")
    nodes.completed(job_id)
    assert (cluster.memory(job_id), cluster.explain(job_id)["reason"]) == (4096, reason)
