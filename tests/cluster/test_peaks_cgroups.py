"""Page cache is not need, unless the job lives on it. `make test-guest` runs these."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.cluster.harness import CGROUPS, FLOOR_MB
from tests.cluster.reruns import CONSENT, where_jobs_cannot_grow

pytestmark = pytest.mark.skipif(not CGROUPS, reason="needs cgroups; run `make test-guest`")

MEM = "--mem=2G"
DISK = Path("/guest/disk")
# Each pass prints its number and how many MB the job has read from the disk so far.
PASSES = f"""
dd if={DISK}/table iflag=nocache count=0 status=none
for pass in $(seq ${{PASSES:-5}}); do
    dd if={DISK}/table of=/dev/null bs=4M count=${{BLOCKS:-256}} status=none
    echo "pass $pass $(awk '/^read_bytes/ {{print int($2 / 2^20)}}' /proc/$$/io)"
done"""


@pytest.fixture(scope="module", autouse=True)
def table():
    subprocess.run(
        ["dd", "if=/dev/zero", f"of={DISK}/table", "bs=4M", "count=256", "conv=fsync"], check=True
    )


def megabytes_read(cluster, job_id):
    return [int(mb) for mb in re.findall(r"pass \d+ (\d+)", cluster.output(job_id))]


def teach_in_turn(cluster, name, **variables):
    """Jobs that run together would share one copy of the file in the cache."""
    return [cluster.learned(cluster.sbatch(MEM, name, **variables))[0] for _ in range(3)]


def test_a_job_that_streams_through_the_cache_is_learned_without_it_and_cut(cluster):
    name = cluster.script("streams.sh", f"{CONSENT}hog 100 1000 & {PASSES}; kill $!; true")
    runs = teach_in_turn(cluster, name, PASSES=1)
    print("streaming:", [(run["peak_mem_mb"], run["peak_source"]) for run in runs])
    for run in runs:
        assert run["peak_mem_mb"] == pytest.approx(115, abs=20)
        assert (run["peak_source"], run["needed_mem_mb"]) == ("sampled", None)
    job_id = cluster.sbatch(MEM, name, PASSES=1)
    assert cluster.memory(job_id) < FLOOR_MB + 50
    assert cluster.attempts(job_id) == ["COMPLETED"]


def test_a_job_that_rereads_its_files_keeps_them_in_the_cache(cluster):
    name = cluster.script("rereads.sh", CONSENT + PASSES)
    runs = teach_in_turn(cluster, name)
    assert all(run["peak_mem_mb"] < 50 and run["needed_mem_mb"] > 1024 for run in runs)
    job_id = cluster.sbatch(MEM, name)
    (run,) = cluster.learned(job_id)
    seconds = [one["end"] - one["start"] for one in (*runs, run)]
    print("rereading:", run["given_mem_mb"], megabytes_read(cluster, job_id), seconds)
    assert 1024 < run["given_mem_mb"] < 1500
    assert megabytes_read(cluster, job_id)[-1] < 1100


def test_a_brief_spike_is_taken_from_the_kernel(cluster):
    (run,) = cluster.learned(cluster.sbatch(MEM, "--wrap=sleep 3; hog 300 0.3; sleep 3"))
    print("spike:", run["peak_mem_mb"], run["peak_source"])
    assert run["peak_mem_mb"] == pytest.approx(310, abs=15)
    assert run["peak_source"] == "kernel"


@where_jobs_cannot_grow
def test_a_cut_job_that_thrashes_is_rescued_and_its_family_is_not_cut_again(cluster):
    body = f"{CONSENT}[ -z $BLOCKS ] || {{ {PASSES}; }}"
    options, sibling = (
        ("--mem=600", "-Jepochs", cluster.script(n, body)) for n in ("a.sh", "b.sh")
    )
    cluster.teach(options, sibling)
    job_id = cluster.sbatch(*options, BLOCKS=100, PASSES=25)
    assert cluster.memory(job_id) == FLOOR_MB
    assert cluster.finish(job_id) == "COMPLETED"
    assert cluster.attempts(job_id) == ["REQUEUED", "COMPLETED"]
    assert "had too little page cache" in cluster.output(job_id)
    assert megabytes_read(cluster, job_id)[-1] < 450
    assert [run["slowed"] for run in cluster.learned(job_id)] == [True, False]
    assert "slowed a job like it" in cluster.predict(*sibling)["why"]
