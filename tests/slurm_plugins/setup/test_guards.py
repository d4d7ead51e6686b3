"""What an install or an uninstall refuses, warns of and keeps, on hosts that the sandbox is not."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.setup import installing, uninstalling, wiring
from slurm_plugins.setup.host import HostRole
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.slurm.conf_files import SlurmConf
from staging.tiers import Speed


@pytest.fixture(autouse=True)
def no_cluster(tmp_path, monkeypatch):
    """So that no uninstall here can reach one that this machine belongs to."""
    (empty := tmp_path / "empty.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(empty))


def obstacles(host, **options):
    install = installing.Install(
        host, installing.InstallOptions(plugin=Path("/bin/true"), **options)
    )
    return " ".join(install.prepare().obstacles)


def installed(host):
    """Slurm's files as an install leaves them."""
    changes = installing.Install(host, installing.InstallOptions()).wiring()
    for change in changes:
        change.make()
    manifest = Manifest(roles=[role.value for role in host.roles])
    return replace(host, conf=SlurmConf.read(host.conf.path), manifest=manifest)


def uninstall(host, **options):
    done = uninstalling.Uninstall(host, uninstalling.UninstallOptions(**options))
    done.carry_out()
    return " ".join(done.plan.next_steps)


def test_a_backup_comes_first_also_where_lua_is_in_use_already(host_with):
    host = host_with("SlurmctldHost=spare", "JobSubmitPlugins=lua")
    assert "slurmctld on spare would lack" in obstacles(host)
    assert "slurmctld on spare" not in obstacles(host, backup_ready=True)


@pytest.mark.skipif(os.geteuid(), reason="only root's files can pass")
def test_code_that_others_can_change_is_refused(host_with, tmp_path):
    host = replace(host_with(roles=[HostRole.LOGIN]), root=Path("/"))
    host.prefix.mkdir()
    assert f"others can change {host.prefix}" not in obstacles(host)
    os.chown(host.prefix, 1234, -1)
    assert "root runs our code, and others can change" in obstacles(host)
    assert "others can change" not in obstacles(host, force=True)


def test_a_forced_uninstall_says_how_to_free_the_jobs_that_it_leaves(host_with):
    assert "Run `sfit sweep` each minute" in uninstall(installed(host_with()), force=True)


def test_the_hook_stays_while_a_line_of_the_sites_has_sbatch_send_called_files(host_with):
    host = installed(host_with("PrEpParameters=slurmfit_called"))
    with pytest.raises(SfitError, match="slurmfit_called, which needs our hook"):
        uninstall(host, force=True)
    assert wiring.is_our_script(host.conf.job_submit)


def test_rules_that_slurm_would_stop_running_are_pointed_out(host_with, tmp_path):
    host = installed(host_with())
    (tmp_path / wiring.CHAINED).write_text("-- written since the install")
    assert "add lua to JobSubmitPlugins" in uninstall(host, force=True)
    assert (tmp_path / "job_submit.lua").read_text() == "-- written since the install"


@pytest.mark.slow
def test_a_purge_keeps_edits_to_our_script_and_a_store_that_it_did_not_make(host_with, tmp_path):
    host = installed(host_with())
    host.config.write_text(f'state_dir = "{tmp_path}/theirs"')
    (tmp_path / "theirs").mkdir()
    with host.conf.job_submit.open("a") as script:
        script.write("-- a rule of the site's")
    assert "theirs holds users' scripts, and stays" in uninstall(host, force=True, purge=True)
    (kept,) = tmp_path.glob("job_submit*")
    assert kept.name == wiring.EDITED
    assert kept.read_text().endswith("-- a rule of the site's")


@pytest.mark.parametrize("speed", [Speed.NETWORK, Speed.DISK])
def test_a_node_leaves_a_plugin_that_other_hosts_may_load(host_with, monkeypatch, speed):
    host = replace(installed(host_with()), roles=frozenset([HostRole.NODE]))
    host.libexec.mkdir(parents=True)
    host.plugin.touch()
    monkeypatch.setattr(Speed, "of", lambda descriptor: speed)
    node = uninstalling.Uninstall(host, uninstalling.UninstallOptions())
    node.preview()
    assert ("other hosts may share" in " ".join(node.plan.obstacles)) == (speed is Speed.NETWORK)
