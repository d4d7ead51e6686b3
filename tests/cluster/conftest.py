"""One real Slurm for the tests that share it, and a way to make more."""

import os
import random
import shutil
import string
from contextlib import contextmanager

import pytest

from tests.cluster.growing import Nodes
from tests.cluster.harness import Cluster
from tests.cluster.shared_export import NFS, Work, mount_export


def pytest_collection_modifyitems(items):
    # These files are among the longest, and by their names they would start last.
    longest = "cluster/test_staging*", "cluster/test_upgrade.py"
    items.sort(key=lambda item: not any(map(item.path.match, longest)))
    if os.geteuid() == 0 and shutil.which("slurmctld", path="/usr/sbin:/usr/local/sbin"):
        return
    for item in items:
        if "cluster" in item.path.parts:
            item.add_marker(pytest.mark.skip(reason="needs root and Slurm; run `make test`"))


@pytest.fixture(scope="session")
def new_cluster(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    built = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    @contextmanager
    def start(extra_conf="", **options):
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), built)
        cluster.boot(extra_conf, **options)
        try:
            yield cluster
        finally:
            cluster.down()

    return start


@pytest.fixture(scope="module")
def cluster(new_cluster, request):
    """Each file has its own, so that files can run side by side and break what they like."""
    kills = getattr(request.module, "KILLS", False)
    with new_cluster(getattr(request.module, "EXTRA_CONF", ""), kills=kills) as started:
        yield started


@pytest.fixture(scope="module")
def nodes(cluster):
    """With this, every job is cut."""
    return Nodes(cluster)


@pytest.fixture
def cleared(nodes):
    yield
    nodes.cleared()


@pytest.fixture(scope="module")
def export(cluster):
    if not (NFS or os.path.exists("/dev/fuse")):
        pytest.skip("needs /dev/fuse")
    return mount_export(cluster)


@pytest.fixture
def work(cluster, export):
    """A job that a failed test leaves paused would keep its node from the later tests."""
    work = Work(
        cluster, export, "".join(random.SystemRandom().choices(string.ascii_lowercase, k=8))
    )
    yield work
    work.gate.unlink(missing_ok=True)
