"""The rules as pure functions, for the clusters that the sandbox cannot be."""

from dataclasses import replace

import pytest

from slurm_plugins.config import Gpus, Mode
from slurm_plugins.controller.deciding import Setting, assess
from slurm_plugins.controller.overrides import Override, Rulebook
from slurm_plugins.controller.policy import reason_to_leave_alone, request_of
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import submission_from
from slurm_plugins.slurm.limits import Limit, Limits
from slurm_plugins.slurm.site import Memory, NodeKind, Partition, Site
from slurm_plugins.slurm.token import Per

SMALL = NodeKind(8000, 8, features=frozenset({"old", "ib"}))
LARGE = NodeKind(64000, 16, 2, frozenset({"new", "ib"}), frozenset({"gpu", "gpu:a100"}))
SITE = Site({"mixed": Partition({SMALL: 10, LARGE: 1}), "small": Partition({SMALL: 10})})


def job(**fields):
    usual = {"user_id": 0, "script": "#!/bin/sh\nrun", "partition": "mixed", "account": "lab"}
    usual |= {"max_share:mixed": 1, "max_share:small": 1, "min_mem_per_node": 4000}
    return submission_from({k: str(v) for k, v in (usual | fields).items() if v is not None})


def per_cpu(mb, **fields):
    return job(min_mem_per_node=None, min_mem_per_cpu=mb, **fields)


@pytest.mark.parametrize(
    ("submission", "fits"),
    [
        (job(), True),
        (job(min_mem_per_node=64000), True),
        (job(min_mem_per_node=64001), False),
        (job(min_mem_per_node=9000, min_nodes=2), False),
        (job(min_mem_per_node=9000, num_tasks=17), False),
        (job(min_mem_per_node=9000, partition="mixed,small"), False),
        (job(min_mem_per_node=9000, features="old"), False),
        (job(min_mem_per_node=9000, features="new&ib"), True),
        (job(min_mem_per_node=9000, features="old|new"), True),
        (job(min_mem_per_node=9000, features="[old|new]"), False),
        (job(min_mem_per_node=8000, features="[old|new]"), True),
        (job(min_mem_per_node=9000, req_nodes="n[1-2]"), False),
        (job(min_mem_per_node=9000, req_nodes="g1", tres_per_node="gres:gpu:a100:1"), True),
        (per_cpu(4000, cpus_per_task=16), True),
        (per_cpu(4001, cpus_per_task=16), False),
        (per_cpu(40000), False),  # one CPU of a two-thread core is charged for both
        (per_cpu(4000, num_tasks=36), True),
        (per_cpu(4000, num_tasks=37), False),
    ],
)
def test_a_request_that_no_nodes_could_hold_is_left_alone(submission, fits):
    assert reason_to_leave_alone(submission, SITE) == (None if fits else Reason.NEVER_FITS)


@pytest.mark.parametrize(
    ("setting", "fields", "reason"),
    [
        ({"requeues": False}, {}, Reason.NO_REQUEUE),
        ({"requeues": False}, {"requeue": 1}, None),
        ({"appends_output": False}, {}, Reason.TRUNCATES_OUTPUT),
        ({"appends_output": False}, {"SLURM_OPEN_MODE": "a"}, None),
        ({"enforces_memory": False}, {}, Reason.NOT_ENFORCED),
        ({"kills_leave_a_sign": False}, {}, Reason.KILLS_UNSEEN),
        ({"partitions": {}}, {}, Reason.UNKNOWN_PARTITION),
        ({"partitions": {"mixed": Partition({}, False)}}, {}, Reason.WHOLE_NODE_PARTITION),
        ({"max_memory": Memory(Per.NODE, 3999)}, {}, Reason.NEVER_FITS),
        ({"max_memory": Memory(Per.CPU, 2000)}, {}, Reason.ABOVE_MAX_MEM_PER_CPU),
        ({"max_memory": Memory(Per.CPU, 2000)}, {"cpus_per_task": 2}, None),
        ({"max_memory": Memory(Per.CPU, 2000)}, {"max_mem_per_cpu:mixed": 4000}, None),
        ({"limits": Limits({"low": Limit(node_mb=3000)})}, {"qos": "Low"}, Reason.NEVER_FITS),
        ({"limits": Limits({}, {("lab", "root"): Limit(shared_mb=3000)})}, {}, Reason.NEVER_FITS),
        ({}, {"min_mem_per_node": None}, Reason.ALL_MEMORY),
        ({}, {"cron_job": "true"}, Reason.SCRONTAB),
        ({}, {"shared": 2}, Reason.EXCLUSIVE),
        ({}, {"shared": 1}, None),
    ],
)
def test_settings_that_would_break_a_rescue(setting, fields, reason):
    assert reason_to_leave_alone(job(**fields), replace(SITE, **setting)) == reason


def test_the_partitions_default_comes_before_the_clusters():
    site = replace(SITE, default_memory=Memory(Per.CPU, 500))
    assert request_of(job(min_mem_per_node=None), site) == Memory(Per.CPU, 500)
    own = job(min_mem_per_node=None, **{"def_mem_per_node:mixed": 3000})
    assert request_of(own, site) == Memory(Per.NODE, 3000)


@pytest.mark.parametrize(
    ("fields", "gpus", "gres"),
    [
        ({"tres_per_node": "gres:gpu:2", "min_nodes": 2}, 4, {"gpu"}),
        ({"tres_per_node": "gres/gpu:a100:2,gres/nvme:100G"}, 2, {"gpu:a100", "nvme"}),
        ({"tres_per_job": "gres:gpu:1g.10gb"}, 1, {"gpu:1g.10gb"}),
        ({"tres_per_task": "cpu=2,gres/gpu=1", "num_tasks": 3}, 3, {"gpu"}),
        ({"tres_per_task": "cpu=2"}, 0, set()),
    ],
)
def test_gpus_in_each_releases_spelling(fields, gpus, gres):
    assert (job(**fields).gpus, job(**fields).gres) == (gpus, gres)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("#SBATCH --mem=4G\nsrun prog --memory 3 --mem-bind=local", None),
        ("prog --mem 4G", None),
        ("srun -n1 \\\n  --mem-per-cpu 1G prog", Reason.STEP_MEMORY),
        ('OPTIONS="--mem=1G"\n/usr/bin/srun $OPTIONS prog', Reason.STEP_MEMORY),
        ("export SLURM_MEM_PER_NODE=900\nsrun prog", Reason.STEP_MEMORY),
        ("# submit with: sbatch job.sh\ncat job.sbatch sbatch.log", None),
        ("id=$(sbatch --parsable next.sh)", Reason.SUBMITS_JOBS),
        ("#!/bin/sh\r\n# sfit OFF\r\nprog", Reason.OPTED_OUT),
        ("echo '#SFIT off'", None),
        ("#SBATCH -o out --open-mode truncate", Reason.TRUNCATES_OUTPUT),
    ],
)
def test_what_a_script_says(script, reason):
    assert reason_in_script(script) == reason


def test_a_kept_verdict_is_the_one_that_each_job_would_get_afresh():
    def setting():
        retried = Override(name="flow-*", allow_no_requeue=True, reason="it retries")
        rulebook = Rulebook(Mode.ENFORCE, [retried])
        return Setting(site=SITE, rulebook=rulebook, planner=Planner(), gpus=Gpus())

    texts = [{}, {"script": None}, {"arguments": "sbatch next"}, {"script": "srun --mem=1G a"}]
    forms = [{}, {"requeue": 0}, {"min_mem_per_node": 64001}, {"partition": "small"}]
    jobs = [job(name=name, **a, **b) for name in ("a", "flow-1") for a in texts for b in forms]
    kept = setting()
    assessments = [assess(one, kept) for one in jobs]
    assert assessments == [assess(one, setting()) for one in jobs]
    assert len({one.reason for one in assessments}) == 6
