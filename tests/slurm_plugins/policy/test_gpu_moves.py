"""Moves as pure functions, for the GPUs and releases that the sandbox cannot be."""

from dataclasses import replace

import pytest

from slurm_plugins.config import Gpus, GpuType
from slurm_plugins.policy.gpu_moves import offer_for
from slurm_plugins.policy.submission import submission_from
from slurm_plugins.slurm.limits import Limit, Limits
from slurm_plugins.slurm.site import Node, NodeKind, Partition, Site
from slurm_plugins.slurm.token import State, Token

GPUS = Gpus(
    types=(
        GpuType(name="big", memory_mb=80_000, group="a"),
        GpuType(name="half", memory_mb=40_000, group="a", slowdown=1.5, shards=8),
        GpuType(name="2g.20gb", memory_mb=20_000, group="a", slowdown=3, mig=True),
        GpuType(name="foreign", memory_mb=16_000, group="b"),
        GpuType(name="loner", memory_mb=10_000),
    )
)
KINDS = {
    kind.name: NodeKind(
        64_000,
        32,
        gres=frozenset({"gpu", "nvme", f"gpu:{kind.name}", *["shard"] * bool(kind.shards)}),
        gpus=frozenset({(kind.name, 2 if kind.name == "half" else 8)}),
    )
    for kind in GPUS.types
}
SITE = Site(
    {"gpu": Partition(dict.fromkeys(KINDS.values(), 1), gpus_in_use=frozenset(KINDS))},
    release=(24, 11),
    nodes={f"n-{name}": Node(kind, ("gpu",)) for name, kind in KINDS.items()},
)
OLD = replace(SITE, release=(22, 5))


def target(need_mb, site=SITE, **fields):
    usual = {"user_id": 0, "script": "#!/bin/sh\nrun", "partition": "gpu", "max_share:gpu": 1}
    usual |= {"min_mem_per_node": 4000, "tres_per_node": "gres/gpu:big:1", "qos": "normal"}
    usual |= {"SLURM_SFIT_DEADLINE": 0, "ntasks_per_socket": 65535}
    job = submission_from({k: str(v) for k, v in (usual | fields).items() if v is not None})
    offer = offer_for(job, site, GPUS)
    return offer and offer.smallest_for(need_mb)


@pytest.mark.parametrize(
    ("need_mb", "asked", "fits"),
    [
        (4000, "gres/gpu:big:1", "shard:half:1"),
        (19_000, "gres/gpu:big:1", "gpu:2g.20gb"),
        (21_000, "gres/gpu:big:1", "shard:half:5"),
        (39_000, "gres/gpu:big:1", "gpu:half"),
        (41_000, "gres/gpu:big:1", None),
        (4000, "gres/gpu:big:2", "gpu:half"),  # neither MIG nor shards
        (4000, "gres/gpu:foreign:1", None),
        (4000, "gres/gpu:1", None),  # it might get a type of another group
        (4000, "gres/gpu:undeclared:1", None),
        (4000, "gres/gpu:big:1,gres/gpu:half:1", None),
        (4000, "gres/shard:2", None),
    ],
)
def test_the_smallest_that_holds_it(need_mb, asked, fits):
    found = target(need_mb, tres_per_node=asked)
    assert (found and found.rewrite and found.name) == fits


@pytest.mark.parametrize(
    ("per", "was", "put"),
    [
        ("node", "gres/nvme:9G,gres/gpu:big", "gres/nvme:9G,gres/gpu:half:1"),
        ("job", "gres:gpu:big:2", "gres:gpu:half:2"),
        ("task", "cpu=2,gres/gpu:big=1", "cpu=2,gres/gpu:half=1"),
    ],
)
def test_only_the_type_changes_and_the_token_holds_both_spellings(per, was, put):
    move = target(39_000, **{"tres_per_node": None, f"tres_per_{per}": was}).rewrite.move
    assert move.fields == ((per, was, put),)
    assert Token.find(str(Token("1", State.LEFT, move=move))).move == move


@pytest.mark.parametrize(
    ("fields", "limits"),
    [
        ({"time_limit": 61}, (61, 92)),
        ({"default_time:gpu": 10, "max_time:gpu": 15}, (10, 15)),
        ({}, (0, 0)),
        ({"time_limit": 2**32 - 1, "default_time:gpu": 10}, (0, 0)),
    ],
)
def test_the_time_limit_is_stretched_by_the_slowdown(fields, limits):
    move = target(39_000, **fields).rewrite.move
    assert (move.minutes, move.stretched) == limits


def limited(**limit):
    return replace(SITE, limits=Limits({"normal": Limit(**limit)}))


@pytest.mark.parametrize(
    ("site", "fields", "obstacle"),
    [
        (SITE, {"tres_per_node": "gres/gpu:big:4"}, "no nodes"),
        (SITE, {"min_mem_per_node": 0}, "no nodes"),
        (SITE, {"max_time:gpu": 60}, "cannot be stretched"),
        (limited(minutes=70), {"time_limit": 60}, "cannot be stretched"),
        (limited(gres=frozenset({"gpu:half"})), {}, "a limit"),
        (SITE, {"script": "srun --gres=gpu:big:1 run"}, "its steps"),
        (limited(counts_minutes=True), {}, "a limit in minutes"),
        (SITE, {"SLURM_SFIT_DEADLINE": None}, "a deadline"),
        (SITE, {"min_mem_per_node": None, "mem_per_tres": "gres/gpu:65000"}, "no nodes"),
        (SITE, {"std_out": "/dev/null", "script": "run\ndate"}, "no sign"),
        (OLD, {"num_tasks": 2}, "could not move it back"),
        (OLD, {"tres_per_node": "gres:gpu:big:1,gres:nvme:1"}, "could not move it back"),
    ],
)
def test_what_stands_in_the_way_is_named(site, fields, obstacle):
    found = target(39_000, site, **fields)
    assert (found.name, found.rewrite) == ("gpu:half", None)
    assert obstacle in found.obstacle


def test_on_22_05_a_job_is_kept_off_the_other_nodes_and_never_put_on_shards():
    name, _, rewrite, _ = target(21_000, OLD, tres_per_node="gres:gpu:big:1")
    assert (name, rewrite.move.fields) == ("gpu:half", (("node", "gres:gpu:big:1", "gres:gpu:1"),))
    assert rewrite.excluded == "n-big,n-2g.20gb,n-foreign,n-loner"


@pytest.mark.parametrize(
    ("script", "unseen"),
    [
        ("run; echo done", False),
        ("run 2>&1 | tee log\necho done", False),
        ("cd a\nrun \\\n  >log 2>&1\n# the end", True),
        ("set -eu\nrun 2>log\necho done", True),
        ("run >log 2>&1\necho done", None),
        ("set -e\nrun &>log &\nwait", None),
        ("set -e\nexec 2>log\nrun || true", None),
        ("run |& gzip >log", None),
    ],
)
def test_a_job_is_moved_only_if_its_failure_would_show(script, unseen):
    rewrite = target(39_000, script=script).rewrite
    assert (rewrite and rewrite.move.unseen) == unseen
