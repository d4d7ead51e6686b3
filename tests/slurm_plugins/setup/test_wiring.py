"""What goes into Slurm's files and ours, for sites and releases that the sandbox is not."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_plugins.errors import SfitError
from slurm_plugins.setup import marks, systemd, templates, wiring
from slurm_plugins.setup.host import HostRole, own_program
from slurm_plugins.setup.installing import Install, InstallOptions
from slurm_plugins.slurm import local


def wire(host):
    wired = replace(host, conf=wiring.wired(host, append_output=False, epilog=True))
    vars(wired)["slurm_version"] = host.slurm_version
    return wired


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_a_node_installed_later_still_calls_the_sites_epilog(host_with):
    host = host_with("Epilog=/etc/slurm/clean")
    assert wiring.sites_own(host, "Epilog") == "/etc/slurm/clean"
    assert wire(host).conf.values("Epilog") == [f"{host.libexec}/epilog"]
    assert wiring.sites_own(wire(host), "Epilog") == "/etc/slurm/clean"


def test_from_24_05_the_sites_epilogs_keep_their_lines_and_run_once(host_with):
    host = wire(host_with("Epilog=/a", "Epilog=b", version="24.05.1"))
    assert host.conf.values("Epilog") == ["/a", "b", f"{host.libexec}/epilog"]
    assert wiring.sites_own(host, "Epilog") is None


def test_a_node_that_is_upgraded_after_its_controller_calls_the_line_that_it_ignores(host_with):
    host = wire(host_with("Epilog=/a", version="24.05.1"))
    vars(host)["slurm_version"] = "23.11.4"
    assert wiring.sites_own(host, "Epilog") == "/a"


def test_an_upgrade_past_24_05_keeps_a_chain(host_with):
    host = wire(host_with("Epilog=/a"))
    vars(host)["slurm_version"] = "24.11.5"
    assert wire(host).conf == host.conf
    assert wiring.sites_own(host, "Epilog") == "/a"


def test_an_epilog_that_cannot_be_chained_is_not_displaced(host_with):
    with pytest.raises(SfitError, match="cannot call pushed-by-slurm; give it a full path"):
        wire(host_with("Epilog=pushed-by-slurm", version="23.11.4"))


def test_the_partition_goes_above_a_default_line_in_any_file_and_stays_there(host_with, tmp_path):
    (tmp_path / "partitions.conf").write_text("PartitionName=DEFAULT QOS=short\nPartitionName=a\n")
    host = wire(host_with("Include partitions.conf", "NodeName=n1", "PartitionName=b"))
    assert host.conf.values("PartitionName") == ["slurmfit", "DEFAULT", "a", "b"]
    assert wire(host).conf == host.conf


def test_a_partition_of_our_name_is_refused_unless_it_was_written_for_us(host_with):
    with pytest.raises(SfitError, match=r"slurm.conf line 3: .* name slurmfit; rename yours"):
        wire(host_with("PartitionName=slurmfit Nodes=n1 Hidden=YES"))
    host = wire(host_with(templates.partition_line()))
    assert host.conf.values("PartitionName") == ["slurmfit"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("", "slurmfit_called"), ('PrEpParameters="a b"', "a b,slurmfit_called")],
)
def test_the_mark_for_called_files_joins_the_sites_words_and_is_undone(host_with, theirs, ours):
    host = host_with(theirs)
    conf = wiring.wired(host, append_output=False, epilog=False, called=True)
    assert conf.values("PrEpParameters") == [ours]
    assert marks.without_ours(conf) == host.conf


@pytest.mark.parametrize(("running", "is_marked"), [("throttle", False), ("lua", True)])
def test_the_mark_waits_until_slurmctld_runs_lua(host_with, monkeypatch, running, is_marked):
    loaded = host_with(f"JobSubmitPlugins={running}").conf
    monkeypatch.setattr(local, "running_conf", lambda: loaded)
    monkeypatch.setattr(local, "is_federated", lambda: False)
    *_, edit = Install(host_with(), InstallOptions()).wiring()
    assert (b"slurmfit_called" in edit.after.data) == is_marked


def test_a_glob_of_epilogs_runs_backwards_until_one_fails(host_with, tmp_path):
    folder = tmp_path / "it's $(here)"
    for name, status in (("10", 0), ("20", 3), ("30", 0)):
        script(folder / name, f"echo {name} $SLURM_JOB_ID; exit {status}")
    for name in wiring.EPILOGS.values():
        text = templates.epilog(name, host_with(), f"{folder}/[0-9]*")
        done = subprocess.run(["sh", "-c", text], env={"SLURM_JOB_ID": "7"}, capture_output=True)
        assert (done.stdout, done.stderr, done.returncode) == (b"30 7\n20 7\n", b"", 3)


def test_a_script_that_slurm_was_not_running_is_not_brought_to_life(host_with, tmp_path):
    (tmp_path / "job_submit.lua").write_text("return slurm.ERROR")
    for change in wiring.script_changes(host_with()):
        change.make()
    assert not (tmp_path / "job_submit.site.lua").exists()
    for change in wiring.script_undoing(wire(host_with())):
        change.make()
    assert [path.read_text() for path in tmp_path.glob("job_submit*")] == ["return slurm.ERROR"]


def test_a_linked_script_comes_back_as_a_link_that_slurmctld_will_load(host_with, tmp_path):
    host, path = host_with("JobSubmitPlugins=job_submit/lua"), tmp_path / "job_submit.lua"
    (tmp_path / "from-git.lua").write_text("-- the site's")
    path.symlink_to("from-git.lua")
    times = [path.stat().st_mtime]
    for changes in (wiring.script_changes, wiring.script_undoing):
        for change in changes(host):
            change.make()
        times.append(path.stat().st_mtime)
    assert path.readlink() == Path("from-git.lua")
    assert int(times[0]) < int(times[1]) < int(times[2])


def test_two_scripts_of_the_sites_are_both_kept(host_with, tmp_path):
    (tmp_path / "job_submit.lua").write_text("-- new")
    (tmp_path / "job_submit.site.lua").write_text("-- old")
    with pytest.raises(SfitError, match="both the site's"):
        wiring.script_changes(host_with("JobSubmitPlugins=lua"))


def test_our_script_stays_while_slurmctld_needs_one_to_start(host_with):
    host = host_with("JobSubmitPlugins=lua")
    wiring.script_changes(host)[0].make()
    with pytest.raises(SfitError, match="could not start without job_submit"):
        wiring.script_undoing(host)


def test_an_edit_to_one_of_our_lines_is_never_lost(host_with):
    host = host_with("JobSubmitPlugins=lua,throttle  # by slurmfit")
    host.manifest.lines.append("JobSubmitPlugins=lua")
    with pytest.raises(SfitError, match="`JobSubmitPlugins=lua,throttle` was edited"):
        wiring.conf_changes(host, wire(host).conf)


def test_a_configless_nodes_cache_is_left_alone(host_with, tmp_path):
    assert wiring.plugstack_changes(host_with(roles=[HostRole.NODE]))
    assert not wiring.plugstack_changes(
        host_with(roles=[HostRole.NODE], folder=tmp_path / "conf-cache")
    )


def test_a_node_leaves_a_shared_plugstack_line_that_another_host_wrote(host_with, tmp_path):
    (tmp_path / "elsewhere.conf").write_text("required pyxis.so")
    controller = host_with("PlugStackConfig=elsewhere.conf")
    wiring.plugstack_changes(controller)[0].make()
    ours, pyxis = (tmp_path / "elsewhere.conf").read_text().splitlines()
    assert ("slurmfit.so" in ours, pyxis) == (True, "required pyxis.so")
    node = replace(controller, roles={HostRole.NODE})
    assert wiring.plugstack_changes(node) == wiring.plugstack_undoing(node) == []
    wiring.plugstack_undoing(controller)[0].make()
    assert (tmp_path / "elsewhere.conf").read_text() == "required pyxis.so"


@pytest.mark.parametrize(("role", "jobs"), [(HostRole.CONTROLLER, 2), (HostRole.BACKUP, 1)])
def test_cron_runs_as_slurm_user_and_a_backup_only_sweeps(host_with, role, jobs):
    lines = templates.cron(host_with(roles=[role])).splitlines()
    entries = [line.split()[5:] for line in lines if line[:1] in set("*0123456789")]
    assert [entry[0] for entry in entries] == ["daemon"] * jobs
    assert entries[0] == ["daemon", "sfit", "sweep"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(host_with, tmp_path):
    host = host_with()
    (host.prefix / "bin").mkdir(parents=True)
    for name in ("sfit", "sfit-node"):
        os.symlink(own_program(name), host.prefix / "bin" / name)
    units = [tmp_path / name for name in systemd.units(host)]
    for unit in units:
        unit.write_text(templates.unit(unit.name, host))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if "fit" in line]) == (
        0,
        [],
    )
    assert "\nUser=daemon\n" in units[0].read_text()
    assert f"\nReadWritePaths={host.state_dir}\n" in units[0].read_text()


@pytest.mark.parametrize(("folder", "is_hidden"), [("/usr", True), ("/home/apps", False)])
def test_the_service_can_see_the_home_that_its_python_is_in(
    host_with, tmp_path, monkeypatch, folder, is_hidden
):
    (link := tmp_path / "python").symlink_to(f"{folder}/bin/python3")
    monkeypatch.setattr(sys, "executable", str(link))
    monkeypatch.setattr(templates, "__file__", "/opt/slurmfit/templates.py")
    assert ("ProtectHome=yes" in templates.unit(systemd.SERVICE, host_with())) == is_hidden
