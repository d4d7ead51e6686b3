import pytest

from slurm_plugins.config import Mode
from slurm_plugins.controller.overrides import Terms
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import Submission
from slurm_plugins.node.settings import Rule, Staging

JOB = Submission(user="user1", account="neuro", name="prep", workdir="/scratch/a/b", script="run")


@pytest.mark.parametrize(
    ("patterns", "matches"),
    [
        ({"account": "neuro"}, True),
        ({"account": "astro"}, False),
        ({"workdir": "/scratch/*"}, True),
        ({"workdir": "/home/*"}, False),
        ({"account": "neuro", "user": "user2"}, False),
    ],
)
def test_a_rule_needs_all_of_its_patterns(patterns, matches):
    planner = Planner(
        Staging(
            roots=("/scratch",), tiers=("/local",), rules=(Rule(stage_out=("out",), **patterns),)
        )
    )
    assert planner.added_to(JOB, Terms(mode=Mode.ENFORCE)).outputs == ("out",) * matches
