"""For the tests in which a job is killed at its cut, and run again."""

from pathlib import Path

import pytest

from tests.cluster.harness import CGROUPS

CONSENT = "#SBATCH --requeue\n"
where_jobs_cannot_grow = pytest.mark.skipif(
    CGROUPS and Path("/sys/fs/cgroup/cgroup.controllers").exists(),
    reason="under cgroup v2 a job on one node grows; run `make test-guest CGROUP=v1`",
)
where_jobs_grow = pytest.mark.skipif(
    CGROUPS and not Path("/sys/fs/cgroup/cgroup.controllers").exists(),
    reason="under cgroup v1 no job grows",
)
