import shutil

import pytest

from predictor import model_check
from tests.predictor.workloads import Site, pipeline


def pytest_itemcollected(item):
    if "trained_state" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def open_site(tmp_path):
    """Opens the one state directory, as a service does each time it starts."""
    sites = []

    def open_site(**settings):
        sites.append(Site(tmp_path / "state", **settings))
        return sites[-1]

    yield open_site
    for site in sites:
        site.close()


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture(scope="session")
def trained_state(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("trained"))
    site.add(pipeline(300))
    site.train()
    site.close()
    return site.state_dir


@pytest.fixture
def trained_site(trained_state, tmp_path, open_site, monkeypatch):
    monkeypatch.setattr(model_check, "MOST_JOBS", 60)  # replaying them is most of a retraining
    shutil.copytree(trained_state, tmp_path / "state")
    return open_site()
