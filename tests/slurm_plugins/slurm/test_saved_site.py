"""tests/cluster/test_saved_output.py reads what the real commands print."""

import gzip

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.past_submission import DefaultRules
from slurm_plugins.slurm.saved_site import read_saved_site
from tests.slurm_plugins.simulation.replays import job

NODES = {
    "c01": (32, 128000, 0, ("main",)),
    "c03": (32, 128000, 0, ("main",)),
    "g1": (64, 512000, 4, ("gpu", "main")),
}
PIPED = """\
NODELIST|PARTITION|CPUS|MEMORY|GRES
c[01,03]|main*|32|128000|(null)
g1|main*|64|512000|gpu:a100:4(S:0,1),shard:8
g1|gpu|64|512000|gpu:a100:4(S:0,1),shard:8
"""
CONF = """\
# NodeName=old CPUs=1
NodeName=DEFAULT Sockets=2 CoresPerSocket=16 RealMemory=128000
nodename=c[01,03] State=UNKNOWN  # two racks
NodeName=g1 ThreadsPerCore=2 RealMemory=516000 \\
    MemSpecLimit=4000 Gres=gpu:a100:3,gpu:t4 Features=fast
NodeSet=fast Feature=fast
PartitionName=DEFAULT Nodes=ALL
PartitionName=main Default=YES
PartitionName=gpu Nodes="fast"
"""
SHOWN = "".join(
    f"NodeName={name} Arch=x86_64\n   CPUAlloc=0 CPUTot={cpus}\n   Gres=gpu:{gpus}\n"
    f"   OS=Linux #1 SMP\n   RealMemory={mb} AllocMem=0\n   Partitions={','.join(partitions)}\n"
    "   AllocTRES=\n   Reason=set RealMemory=1 [root@2024-01-01]\n\n"
    for name, (cpus, mb, gpus, partitions) in NODES.items()
)
TWO_TABLES = """\
[ann@login1 ~]$ sinfo
PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
main*        up 2-00:00:00      3    mix c[01,03],g1
gpu          up   infinite      1 alloc# g1
empty        up   infinite      0    n/a
[ann@login1 ~]$ sinfo -e -o "%N %D %z %m %G %E"
Mon Jan  8 10:00:00 2024
NODELIST NODES S:C:T MEMORY GRES REASON
c[01,03] 2 2:16:1 128000 (null) bad fan
g1 1 2:16:2 512000 gpu:4 none
"""


@pytest.fixture
def read(tmp_path):
    def read(text, notes=None):
        (tmp_path / "nodes").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_saved_site([tmp_path / "nodes"], pytest.fail if notes is None else notes.append)

    return read


def sizes(site):
    return {
        name: (n.kind.cpus, n.kind.memory_mb, sum(dict(n.kind.gpus).values()), n.partitions)
        for name, n in site.nodes.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        PIPED,
        PIPED.replace("|", ","),
        PIPED.replace("|", "\t").replace("\n", "\r\n").encode("utf-16"),
        "".join('"' + line.replace("|", '";"') + '"\n' for line in PIPED.splitlines()),
        f"Our nodes in 2024\n\n{PIPED.lower()}\n\n{PIPED}",
        gzip.compress(PIPED.encode(), mtime=0),
        CONF,
        CONF.replace("=", " = "),
        SHOWN,
        SHOWN.replace("\n   ", "\n"),
        SHOWN.replace("\n   ", " "),
        TWO_TABLES,
    ],
    ids=lambda text: "",
)
def test_each_form_gives_the_same_nodes(read, text):
    assert sizes(read(text)) == NODES


def test_an_included_file_is_looked_for_beside_the_copy(read, tmp_path):
    notes = []
    (tmp_path / "nodes.conf").write_text(CONF)
    site = read("Include /nowhere/nodes.conf\ninclude absent.conf\n", notes)
    assert sizes(site) == NODES
    assert ["absent.conf is missing" in note for note in notes] == [True]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("", None),
        ("SelectTypeParameters=CR_Core", Reason.WHOLE_NODE_PARTITION),
        ("SelectType              = select/linear", Reason.WHOLE_NODE_PARTITION),
        ("PartitionName=main OverSubscribe=EXCLUSIVE", Reason.WHOLE_NODE_PARTITION),
        ("JobAcctGatherParams=OverMemoryKill", Reason.CANNOT_GROW),
        ("CgroupPlugin=cgroup/v1", Reason.CANNOT_GROW),
        ("PreemptMode=SUSPEND,GANG", Reason.CANNOT_GROW),
        ("VSizeFactor=110", Reason.VSIZE_FACTOR),
    ],
)
def test_the_sites_settings_decide_what_is_left_alone(read, setting, reason):
    rules = DefaultRules(read(CONF + setting))
    assert rules.verdict(job()).reason is reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it shows no node with both its CPUs and its memory"),
        (TWO_TABLES.partition("empty")[0], "it shows no node with both"),
        (PIPED.partition("\n")[2], "it shows no node with both"),
        ('{"nodes": []}', "it is JSON"),
        (PIPED.replace("128000", "128000+"), "line 2: nodes of several sizes share this row"),
        (PIPED.replace("128000", "125G"), "line 2: '125G' is not a memory size in MB"),
        (PIPED.replace("01,03]", "01,0"), "line 2: 'c.01,0' is not a whole list of hosts"),
        (PIPED.replace(":4(S:0,1),shard:8", ""), "line 3: 'gpu:a100' has no count of GPUs"),
        (PIPED.replace("|32|", "|"), "line 2: 4 cells for 5 columns"),
        (f"{CONF}PartitionName=x Nodes=lost", "it lacks the size of node lost"),
        ("NodeName=n[1-99999999][1-99999999] CPUs=1", "at most 20,000 nodes"),
        ("NodeName=n[1-99999999,99999999-1] CPUs=1", "at most 20,000 nodes"),
        pytest.param(f"NodeName={'n' * 300} CPUs=1", "over 255 characters", id="long name"),
        pytest.param("Include more.conf\n" * 101, "over 100 Include lines", id="includes"),
        ("NodeName=a[1-10001] CPUs=1\nNodeName=b[1-10000] CPUs=1", "at most 20,000 nodes"),
        pytest.param(
            "NodeName=n[1-1000]\n"
            + "".join(f"PartitionName=p{n} Nodes=ALL\n" for n in range(1001)),
            "named over 1,000,000 times",
            id="mentions",
        ),
        pytest.param(
            CONF + "".join(f"PartitionName=p{n}\n" for n in range(2001)),
            "at most 2,000 partitions",
            id="partitions",
        ),
        pytest.param(gzip.compress(b"\n" * 700_000, mtime=0), "over 600,000 lines", id="lines"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(read, text, message):
    with pytest.raises(SfitError, match=message):
        read(text)


def test_a_row_of_totals_is_no_node(read):
    assert list(read("NODELIST,PARTITION,CPUS,MEMORY\nn1,p,8,900\nTotal,,8,900\n").nodes) == ["n1"]
