from collections import Counter

import pytest

from slurm_plugins.slurm.stranded import Request, Room, stranded_cores

MAIN = frozenset({"main"})
FULL, ROOMY = Room(MAIN, 10, 1000, 0), Room(MAIN, 10, 9000, 0)
JOB = Request(MAIN, nodes=1, cores=4, memory_mb=8000, gpus=0)


@pytest.mark.parametrize(
    ("rooms", "requests", "stranded"),
    [
        ([FULL], {JOB: 1}, 4),
        ([FULL, FULL], {JOB: 100}, 20),
        ([FULL], {}, 0),
        ([FULL, ROOMY], {JOB: 1}, 0),
        ([FULL, ROOMY], {JOB._replace(nodes=2): 1}, 8),
        ([FULL], {JOB._replace(nodes=2): 1}, 0),
        ([FULL], {JOB._replace(cores=11): 1}, 0),
        ([FULL], {JOB._replace(gpus=1): 1}, 0),
        ([FULL], {JOB._replace(partitions=frozenset({"other"})): 1}, 0),
        ([FULL._replace(is_empty=True)], {JOB: 1}, 0),
    ],
)
def test_cores_are_stranded_only_for_jobs_that_lack_nothing_but_memory(rooms, requests, stranded):
    assert stranded_cores(rooms, Counter(requests)) == stranded
