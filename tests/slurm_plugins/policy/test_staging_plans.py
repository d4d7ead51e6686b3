from dataclasses import replace

import pytest

from slurm_plugins.config import Mode
from slurm_plugins.node_config import Rule, Staging
from slurm_plugins.policy.overrides import Terms
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.policy.submission import Submission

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
    planner = StagingPlanner(
        Staging(
            roots=("/scratch",), tiers=("/local",), rules=(Rule(stage_out=("out",), **patterns),)
        )
    )
    assert planner.added_to(JOB, Terms(mode=Mode.ENFORCE)).outputs == ("out",) * matches


def test_runs_with_their_own_stage_options_are_watched_apart():
    planner = StagingPlanner(Staging(roots=("/scratch",), tiers=("/local",)))
    jobs = [replace(JOB, staging=options) for options in ("", "&in=data", "&out=results")]
    assert len({planner.added_to(job, Terms(mode=Mode.ENFORCE)).key for job in jobs}) == 3
