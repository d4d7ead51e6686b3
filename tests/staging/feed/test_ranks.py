"""Which descendants of a step's task have its rank. tests/cluster has the tasks themselves."""

import os
import re
import subprocess
import sys

import pytest

SAY_RANK = 'from staging.feed.ranks import launched_as; print("rank %d of %d" % launched_as())'
AS_SRUN_PTY = "import pty, sys; pty.spawn(sys.argv[1:])"


@pytest.mark.parametrize(
    ("task", "typed", "rank"),
    [
        (["bash", "--norc"], "sh train.sh; exit\n", "0 of 1"),
        (["sh", "train.sh"], "", "0 of 4"),
    ],
)
def test_a_command_typed_at_a_step_s_prompt_has_no_rank(tmp_path, task, typed, rank):
    (tmp_path / "train.sh").write_text(f"{sys.executable} -c '{SAY_RANK}'")
    stepd = "exec -a 'slurmstepd: [7.0]' bash -c '\"$@\"; exit' - \"$@\""
    done = subprocess.run(
        ["bash", "-c", stepd, "-", sys.executable, "-c", AS_SRUN_PTY, *task],
        env=os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "HISTFILE": ""},
        cwd=tmp_path,
        input=typed,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert re.findall(r"rank (\d of \d)", done.stdout) == [rank]
