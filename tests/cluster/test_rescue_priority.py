"""A job that we requeue keeps its place in the queue."""

import pytest

from tests.cluster.harness import ASKED_MB, GROWN_MB, until
from tests.cluster.reruns import where_jobs_cannot_grow

pytestmark = where_jobs_cannot_grow

WHOLE_NODE = "--nodelist=n2", "--cpus-per-task=16", f"--mem={ASKED_MB}"
MULTIFACTOR = "PriorityType=priority/multifactor\nPriorityWeightAge=100000\nPriorityMaxAge=60\n"


def in_turn(name, then=":"):
    return f"--wrap=echo {name} >>order; while [ -e {name}.gate ]; do sleep 0.2; done; {then}"


@pytest.mark.parametrize(
    "conf", ["PriorityType=priority/basic\n", MULTIFACTOR], ids=["basic", "age"]
)
def test_a_rerun_starts_before_the_younger_jobs_that_still_wait(new_cluster, conf):
    with new_cluster(conf, kills=True) as cluster:
        cluster.root("sfit", "override", "add", "--pin=300M", "--reason=a test")
        for name in ("old", "young"):
            (cluster.home / f"{name}.gate").touch()
        until(lambda: cluster.predict("--requeue", *WHOLE_NODE, "--wrap=:")["action"] == "cut")
        old = cluster.sbatch("--requeue", *WHOLE_NODE, in_turn("old", f"hog {GROWN_MB} 1"))
        until((cluster.home / "order").exists)
        young = [cluster.sbatch(*WHOLE_NODE, in_turn("young")) for _ in range(6)]
        (cluster.home / "old.gate").unlink()

        # One of them takes the node while the old job is held.
        until(lambda: "state=rescued" in cluster.show(old, "admin_comment"))
        # Its old priority is set after its release, and then leaves the token.
        until(lambda: ",prio=" not in cluster.show(old, "admin_comment"))
        until(lambda: cluster.show(old, "Reason") in ("Resources", "Priority"))
        for job_id in young:  # Slurm counts a job's age at each update, or else every 5 minutes
            cluster.root("scontrol", "update", f"JobId={job_id}", "Comment=older")
        (cluster.home / "young.gate").unlink()
        assert cluster.finish(old) == "COMPLETED"
        assert (cluster.home / "order").read_text().split()[:3] == ["old", "young", "old"]
