import pytest

from tests.slurm_plugins.report.stores import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "a state? 100%")
