"""The feed's example job, and how a loader finds its rank, on real Slurm."""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.harness import until

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("numba", "cryptography", "torch"))), reason="needs the extra `feed`"
)

EXAMPLE = Path(__file__).parents[2] / "examples/feed"
SAY_RANK = """
from staging.feed.ranks import launched_as
print("rank %d of %d" % launched_as())
"""


def test_the_example_trains_on_two_nodes_that_share_out_the_work(cluster):
    shutil.copytree(EXAMPLE, cluster.home, dirs_exist_ok=True, copy_function=shutil.copyfile)
    cluster.home.chmod(0o1777)
    job = cluster.sbatch("job.sh")
    assert cluster.finish(job) == "COMPLETED", cluster.output(job)
    output = cluster.output(job)
    assert "rank 0 of 2 on n1 tested 1000 nodes" in output
    assert "rank 1 of 2 on n2 tested 1000 nodes" in output
    assert float(re.search(r"accuracy (\S+) on 2000 nodes", output)[1]) > 0.85
    assert not list(cluster.home.glob("tmp.*"))


def test_only_the_tasks_of_srun_have_ranks(cluster):
    (cluster.home / "rank.py").write_text(SAY_RANK)
    say = f"{sys.executable} rank.py"
    job = cluster.sbatch(
        "-n3", cluster.script("ranks", f"{say}; srun {say} | sort; srun -n1 {say}")
    )
    assert cluster.finish(job) == "COMPLETED"
    ranks = ["0 of 1", "0 of 3", "1 of 3", "2 of 3", "0 of 1"]
    assert re.findall("rank (.*)", cluster.output(job)) == ranks


def test_a_job_does_not_inherit_the_ranks_of_the_step_that_submitted_it(cluster):
    (cluster.home / "rank.py").write_text(SAY_RANK)
    child = cluster.script("child", f"{sys.executable} rank.py")
    submit = f"[ $SLURM_PROCID != 1 ] || sbatch --parsable -n1 {child}"
    job = cluster.run("srun", "-n2", "sh", "-c", submit)
    assert until(lambda: re.findall("rank (.*)", cluster.output(job))) == ["0 of 1"]
