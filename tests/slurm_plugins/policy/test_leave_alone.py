"""The rules as pure functions, for the clusters that the sandbox cannot be."""

from dataclasses import replace

import pytest

from slurm_plugins.config import Gpus, Mode
from slurm_plugins.policy.decide import DecisionContext, assess
from slurm_plugins.policy.leave_alone import (
    Reason,
    reason_in_script,
    reason_to_leave_alone,
    request_of,
)
from slurm_plugins.policy.overrides import Override, OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.policy.submission import submission_from
from slurm_plugins.slurm.limits import Limit, Limits
from slurm_plugins.slurm.site import Memory, NodeKind, Partition, Site
from slurm_plugins.slurm.token import Per

SMALL = NodeKind(8000, 8, features=frozenset({"old", "ib"}))
GPUS = frozenset({"gpu", "gpu:a100"}), frozenset({("a100", 2)})
LARGE = NodeKind(64000, 16, 2, frozenset({"new", "ib"}), *GPUS)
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
    ("changes", "fields", "reason"),
    [
        ({"requeues": False, "enforces_memory": False}, {}, None),
        ({"limits_virtual_memory": True}, {}, Reason.VSIZE_FACTOR),
        ({"is_federated": True}, {}, Reason.FEDERATION),
        ({}, {"SLURM_SFIT_DEADLINE": 1}, Reason.DEADLINE),
        ({}, {"SLURM_SFIT_MEM_UPDATE": 1}, Reason.MEM_UPDATE),
        ({}, {"reservation": "course", "partition": None}, Reason.RESERVATION),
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
def test_settings_that_rule_out_any_cut(changes, fields, reason):
    assert reason_to_leave_alone(job(**fields), replace(SITE, **changes)) == reason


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
        ("#SBATCH --mem=4G --open-mode=truncate\nsrun --mem=1G prog\nsbatch next.sh", None),
        ("#SBATCH -t 5 --deadline=now+1hour", Reason.DEADLINE),
        ("#SBATCH --mem-update=10@5", Reason.MEM_UPDATE),
        ("prog --deadline 3", None),
        ("#!/bin/sh\r\n# sfit OFF\r\nprog", Reason.OPTED_OUT),
        ("echo '#SFIT off'", None),
    ],
)
def test_what_a_script_says(script, reason):
    assert reason_in_script(script) == reason


def context(site=SITE, **override):
    overrides = [Override(reason="a test", **override)] if override else []
    overrides = OverridesInForce(Mode.ENFORCE, overrides)
    return DecisionContext(site=site, overrides=overrides, planner=StagingPlanner(), gpus=Gpus())


GROWS, IS_RERUN = (None, True), (None, False)
NO_GROWTH = {"no_growth_partitions": frozenset({"mixed"})}
UNGUARDED = NO_GROWTH | {"unguarded_partitions": frozenset({"mixed"})}
LIMITED = {"limits": Limits({}, {("lab", "root"): Limit(shared_mb=50_000)})}


@pytest.mark.parametrize(
    ("site", "fields", "override", "expected"),
    [
        ({}, {}, {}, GROWS),
        ({}, {"requeue": 0}, {}, GROWS),
        ({}, {"requeue": 1}, {}, GROWS),
        ({"enforces_memory": False, "requeues": False}, {}, {}, GROWS),
        ({}, {"num_tasks": 16}, {}, GROWS),
        ({}, {"num_tasks": 17}, {}, Reason.SEVERAL_NODES),
        (LIMITED, {}, {}, GROWS),
        (LIMITED, {"num_tasks": 4}, {}, Reason.SEVERAL_NODES),
        ({}, {"min_nodes": 1, "max_nodes": 2}, {}, Reason.SEVERAL_NODES),
        ({}, {"req_nodes": "n[1-2]"}, {}, Reason.SEVERAL_NODES),
        ({}, {"min_nodes": 2}, {}, Reason.SEVERAL_NODES),
        ({}, {"min_nodes": 2, "requeue": 1}, {}, IS_RERUN),
        ({"enforces_memory": False}, {"min_nodes": 2, "requeue": 1}, {}, Reason.KILLS_UNSEEN),
        (NO_GROWTH, {}, {}, Reason.CANNOT_GROW),
        (NO_GROWTH, {"partition": "small"}, {}, GROWS),
        (NO_GROWTH, {"partition": "small,mixed"}, {}, Reason.CANNOT_GROW),
        ({"polls_memory": True}, {}, {}, Reason.CANNOT_GROW),
        (NO_GROWTH, {"requeue": 1}, {}, IS_RERUN),
        (NO_GROWTH | {"kills_leave_a_sign": False}, {"requeue": 1}, {}, Reason.KILLS_UNSEEN),
        (NO_GROWTH, {}, {"allow_rerun": True}, IS_RERUN),
        (NO_GROWTH, {"requeue": 0}, {"allow_rerun": True}, Reason.NO_REQUEUE),
        (NO_GROWTH | {"requeues": False}, {}, {"allow_rerun": True}, Reason.NO_REQUEUE),
        (NO_GROWTH, {"requeue": 0}, {"allow_no_requeue": True}, IS_RERUN),
        (NO_GROWTH, {}, {"allow_no_requeue": True}, Reason.CANNOT_GROW),
        (UNGUARDED, {}, {}, (Reason.UNGUARDED, True)),
    ],
)
def test_a_job_grows_or_is_rerun_by_consent_or_is_left_alone(site, fields, override, expected):
    found = assess(job(**fields), context(replace(SITE, **site), **override))
    expected = (expected, False) if isinstance(expected, Reason) else expected
    assert (found.reason, found.grows) == expected


def test_a_job_that_slurm_spread_before_is_taken_for_one_on_several_nodes():
    assert assess(job(num_tasks=4), context(), usual_nodes=2).reason is Reason.SEVERAL_NODES


@pytest.mark.parametrize(
    ("submission", "least_mb"),
    [
        (job(), 0),
        (job(min_mem_per_node=60000), 8001),
        (job(min_mem_per_node=60000, features="new"), 0),
        (job(min_mem_per_node=60000, cpus_per_task=9), 0),
        (per_cpu(4000, cpus_per_task=4), 2001),
        (per_cpu(4000, num_tasks=4), 2001),
    ],
)
def test_a_cut_keeps_a_job_off_the_nodes_that_could_not_hold_its_request(submission, least_mb):
    assert assess(submission, context()).least_mb == least_mb


@pytest.mark.parametrize("prefix", ["gres:", "gres/"])
def test_memory_by_the_gpu_is_judged_for_all_the_jobs_gpus(prefix):
    def by_gpu(mb):
        gpus = {"mem_per_tres": f"{prefix}gpu:{mb}", "tres_per_node": f"{prefix}gpu:2"}
        return assess(job(min_mem_per_node=None, **gpus), context())

    assert (by_gpu(32000).request, by_gpu(32000).grows) == (Memory(Per.GPU, 32000), True)
    assert by_gpu(32001).reason is Reason.NEVER_FITS


def test_a_kept_verdict_is_the_one_that_each_job_would_get_afresh():
    def fresh():
        return context(replace(SITE, **NO_GROWTH), name="flow-*", allow_no_requeue=True)

    texts = [{}, {"script": None}, {"script": "#SFIT off"}]
    forms = [{}, {"requeue": 0}, {"min_mem_per_node": 64001}, {"partition": "small"}]
    jobs = [job(name=name, **a, **b) for name in ("a", "flow-1") for a in texts for b in forms]
    kept = fresh()
    assessments = [assess(one, kept) for one in jobs]
    assert assessments == [assess(one, fresh()) for one in jobs]
    assert len({one.reason for one in assessments}) == 6
