import shutil

import pytest

from slurm_plugins.setup.host import Host, HostRole
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.slurm.conf_files import SlurmConf


@pytest.fixture
def host_with(tmp_path):
    if not shutil.which("scontrol"):
        pytest.skip("needs Slurm's commands")

    def make(
        *lines, version="22.05.8", roles=(HostRole.CONTROLLER, HostRole.NODE), folder=tmp_path
    ):
        folder.mkdir(exist_ok=True)
        text = "\n".join(["SlurmctldHost=head", "SlurmUser=daemon", *lines, ""])
        (folder / "slurm.conf").write_text(text)
        conf = SlurmConf.read(folder / "slurm.conf")
        config = tmp_path / "slurmfit.toml"
        host = Host(frozenset(roles), tmp_path, tmp_path / "opt", config, conf, Manifest())
        vars(host)["slurm_version"] = version
        return host

    return make
