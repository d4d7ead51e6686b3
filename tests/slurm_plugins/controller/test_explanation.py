import pytest

from predictor import Job
from slurm_plugins.config import Mode
from slurm_plugins.controller.explanation import advice
from slurm_plugins.policy.decision import Decision
from slurm_plugins.slurm.token import State


@pytest.mark.parametrize("grows", [True, False])
def test_the_line_at_a_terminal_says_what_happens_if_a_cut_is_too_small(grows):
    cut = {"state": State.CUT, "asked_mb": 4000, "safe_mb": 500, "grows": grows}
    line = advice(Decision(id="1", uid=0, mode=Mode.ENFORCE, job=Job(), why="", **cut))
    assert "cut --mem=4000M to --mem=500M" in line
    assert ("it grows" in line, "is rerun" in line) == (grows, not grows)
