import os
import signal

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.simulation.second_process import LEAST_JOBS, second_process

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def test_work_is_done_in_another_process_that_ends_without_finishing_it():
    with second_process(LEAST_JOBS) as executor:
        assert executor.submit(os.getpid).result() == executor.process.pid
        executor.submit(signal.pause)
    assert executor.process.returncode == -signal.SIGKILL


def test_a_killed_process_gives_one_line():
    with second_process(LEAST_JOBS) as executor:
        for work in ((os._exit, 1), (len, bytes(10))):
            with pytest.raises(SfitError, match="second process ended"):
                executor.submit(*work).result()
