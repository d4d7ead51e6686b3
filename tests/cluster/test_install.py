"""A stock cluster with hooks of its own gets slurmfit, uses it, and is rid of it again.

The tests tell one story, so each starts where the one before it ended.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.setup.path_changes import PlannedFile, digest
from slurm_plugins.slurm.release import release_in
from tests.cluster.harness import ASKED_MB, FLOOR_MB, GROWN_MB, until
from tests.cluster.installing import (
    INSIDE,
    JOB,
    OPT,
    assert_doctor_is_soon_content,
    covered,
    edited,
    files,
    problems,
    restart,
    sfit,
    start_unit,
    submit,
    teach,
)

SITE = {
    "hooks.conf": "JobSubmitPlugins=lua  # since 2019\n"
    f"Epilog={INSIDE}/etc/epilog.d/*\nEpilogSlurmctld={INSIDE}/etc/after-job\n"
    # None of these may reach the holders.
    "DisableRootJobs=YES\nMaxMemPerCPU=1000\nAccountingStorageEnforce=limits\n"
    "PartitionName=DEFAULT AllowAccounts=lab QOS=normal OverSubscribe=FORCE MinNodes=2 ReqResv=YES "
    'MaxTime=5 PriorityTier=9 DefMemPerCPU=900 TRESBillingWeights="Mem=1"',
    "job_submit.lua": """function slurm_job_submit(job)
        return job.name == "forbidden" and slurm.ERROR or slurm.SUCCESS end
        function slurm_job_modify() return slurm.SUCCESS end""",
    "epilog.d/clean": f"#!/bin/sh\necho $SLURM_JOB_ID >>{INSIDE}/home/epilog.log\n",
    "after-job": f"#!/bin/sh\necho $SLURM_JOB_ID >>{INSIDE}/home/after-job.log\n",
}


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster(stock=True) as cluster:
        (cluster.folder / "etc/epilog.d").mkdir()
        for name, text in SITE.items():
            (cluster.folder / "etc" / name).write_text(text)
            (cluster.folder / "etc" / name).chmod(0o755)
        with (cluster.folder / "etc/slurm.conf").open("a") as conf:
            conf.write("Include hooks.conf\n")
        restart(cluster, "slurmctld", "n1", "n2")
        cluster.as_found = files(cluster)
        yield cluster


def assert_the_sites_hooks_run(cluster, job_id):
    assert cluster.call("sbatch", "--job-name=forbidden", "--wrap=:").returncode
    for log in ("epilog.log", "after-job.log"):
        path = cluster.home / log
        until(lambda path=path: path.exists() and job_id in path.read_text().split())
    assert cluster.root("sinfo", "--noheader", "--list-reasons") == ""


def grown_job(cluster):
    """One that holds more than it has booked until the file `stay` goes."""
    (cluster.home / "stay").touch()
    cluster.root("sfit", "override", "add", "--name=grown", f"--pin={FLOOR_MB}", "--reason=test")
    hold = f"--wrap=hog {GROWN_MB} 600 & while [ -e stay ]; do sleep 0.2; done; kill $!; hog 700 1"
    job_id = submit(cluster, JOB[0], "-Jgrown", "-wn1", hold)
    assert cluster.memory(job_id) == FLOOR_MB
    until(lambda: holders(cluster))
    return job_id


def holders(cluster):
    return cluster.root("squeue", "-h", "-pslurmfit", "-tS", "-o%i")


def test_a_dry_run_shows_each_change_and_makes_none(cluster):
    plan = sfit(cluster, "install", "--dry-run")
    assert files(cluster) == cluster.as_found
    assert plan["roles"] == ["controller", "node"]
    diffs = {Path(change["path"]).name: change["diff"] for change in plan["changes"]}
    assert diffs["slurm.conf"][0].startswith("+PartitionName=slurmfit Nodes=ALL")
    assert "JobFileAppend" not in str(diffs["slurm.conf"])
    assert "+PrEpParameters=slurmfit_called" in str(diffs["slurm.conf"])
    order = [name for name in diffs if name != "hooks.conf"]
    assert order[-4:] == ["job_submit.site.lua", "job_submit.lua", "plugstack.conf", "slurm.conf"]


def test_what_would_stop_slurmctld_or_drain_a_node_is_refused(cluster):
    more = "SlurmctldHost=spare(127.0.0.2)\nPluginDir=/run/plugins\nInclude hooks.conf"
    plugins = cluster.root("sh", "-c", "scontrol show config | sed -n 's/^PluginDir *= //p'")
    cluster.root("sh", "-c", f"cp -rs {plugins} /run/plugins; rm /run/plugins/job_submit_lua.so")
    with (
        edited(cluster.folder / "etc/hooks.conf", "JobSubmitPlugins=lua", ""),
        edited(cluster.folder / "etc/slurm.conf", "Include hooks.conf", more),
    ):
        before, command = files(cluster), ("install", "--epilog", "--plugin=/bin/true")
        obstacles = sfit(cluster, *command, "--dry-run", status=1)["obstacles"]
        assert "nothing was changed" in sfit(cluster, *command, status=2)
        assert files(cluster) == before
    causes = ("refuses the plugin", "no job_submit_lua.so", "slurmctld on spare", "drains a node")
    assert [cause for cause, said in zip(causes, obstacles, strict=True) if cause not in said] == []


def test_a_script_in_the_wrong_folder_and_a_socket_in_a_shared_one_are_refused(cluster):
    (linked := cluster.folder / "linked").mkdir()
    (linked / "slurm.conf").symlink_to("/etc/slurm/slurm.conf")
    (linked / "hooks.conf").touch()
    (linked / "own.toml").write_text('submit_socket = "/run/slurmfit.sock"')
    env = (f"SLURM_CONF={linked}/slurm.conf", f"SFIT_CONFIG={linked}/own.toml")
    command = ("install", "controller", "--dry-run", "--plugin=/bin/true")
    obstacles = " ".join(sfit(cluster, *command, env=env, status=1)["obstacles"])
    assert "slurmctld may read /etc/slurm/slurm.conf" in obstacles
    assert "/run is not for slurmfit alone" in obstacles


def test_an_install_that_stops_half_way_can_be_undone(cluster):
    cron = INSIDE / "system/etc/cron.d"
    cluster.root("mkdir", "-p", cron)
    with covered(cluster, cron, "-t", "tmpfs", "-o", "ro", "none"):
        assert "Read-only file system" in sfit(cluster, "install", status=2)
    assert (cluster.folder / OPT / "libexec/slurmfit.so").exists()
    assert "was cut short" in str(sfit(cluster, "install", "--dry-run"))
    sfit(cluster, "uninstall", "--purge")
    cluster.root("rmdir", cron, cron.parent, INSIDE / "system")
    assert files(cluster) == cluster.as_found


def test_an_install_restarts_nothing_and_a_second_changes_nothing(cluster):
    daemons = cluster.root("pgrep", "-x", "(slurmctld|slurmd)(-wlm)?")
    sfit(cluster, "install", "--append-output")
    installed = files(cluster)
    again = sfit(cluster, "install")
    assert again["changes"] == again["next"] == []
    assert "JobFileAppend=1" in (cluster.folder / "etc/slurm.conf").read_text()
    assert files(cluster) == installed
    assert cluster.root("pgrep", "-x", "(slurmctld|slurmd)(-wlm)?") == daemons
    backups = [path.read_text() for path in (cluster.folder / "etc/before-install").iterdir()]
    assert SITE["job_submit.lua"] in backups
    assert cluster.as_found["etc/slurm.conf"][0].data.decode() in backups


def test_an_install_that_stops_after_its_last_change_still_names_each_step(cluster):
    replace(Manifest.read(cluster.folder / "etc"), release="").write(cluster.folder / "etc")
    again = sfit(cluster, "install")
    assert again["changes"] == []
    for step in ("Copy slurm.conf", "Restart slurmd", "scontrol reconfigure", "sfit doctor"):
        assert step in str(again["next"])
    assert sfit(cluster, "install")["next"] == []


def test_an_upgrade_that_stops_half_way_takes_no_file_of_ours_for_the_admins(cluster):
    cron, name = INSIDE / "system/etc/cron.d", "slurmfit"
    crontab = cluster.folder / cron.relative_to(INSIDE) / name
    current, older = crontab.read_bytes(), b"# from an older release\n"
    crontab.write_bytes(older)
    manifest = Manifest.read(cluster.folder / "etc")
    manifest.files[str(cron / name)] = digest(PlannedFile(older))
    manifest.write(cluster.folder / "etc")
    with covered(cluster, cron, "--bind", "-o", "ro", cron):
        assert "Read-only file system" in sfit(cluster, "install", status=2)
    sfit(cluster, "install")
    assert crontab.read_bytes() == current

    crontab.write_bytes(older)
    assert "has your edits" in str(sfit(cluster, "install")["next"])
    assert crontab.read_bytes() == older
    crontab.write_bytes(current)


def test_doctor_names_what_is_left_to_do_and_is_then_content(cluster):
    assert problems(cluster).keys() == {"service", "fallback", "partition", "slurmd", "agent"}
    tiers = f'roots = ["{cluster.folder}"]\ntiers = ["/run/ram"]\nalways = true\nspool_dir ='
    config = cluster.folder / "etc/slurmfit.toml"
    config.write_text(config.read_text().replace("\nspool_dir =", f"\n{tiers}"))
    restart(cluster, "n1", "n2")
    cluster.root("scontrol", "reconfigure")
    start_unit(cluster, "slurmfit.service")
    start_unit(cluster, "slurmfit-node.service")
    assert_doctor_is_soon_content(cluster)


def test_a_cut_job_grows_by_a_holder_and_the_sites_hooks_still_run(cluster):
    sfit(cluster, "install", "--epilog")
    cluster.root("scontrol", "reconfigure")
    cluster.root("sfit", "mode", "enforce")
    teach(cluster)
    job_id = grown_job(cluster)
    assert problems(cluster) == {}
    assert "No holder or gate is left over" in cluster.root("sfit", "doctor")
    (cluster.home / "stay").unlink()
    assert cluster.attempts(job_id) == ["COMPLETED"]
    assert_the_sites_hooks_run(cluster, job_id)


def test_a_holder_costs_one_core_whatever_the_site_limits_and_doctor_finds_a_stray_one(cluster):
    cluster.stop("slurmfit.service")  # or it would sweep
    holder = "--no-shell", "--immediate=5", "-pslurmfit", "-Jslurmfit", "-wn2", "--mem=3000"
    cluster.root("salloc", *holder, "--time=600")
    assert cluster.root("squeue", "-h", "-pslurmfit", "-wn2", "-o%C %D") == "1 1"
    cluster.root("sacctmgr", "-i", "modify", "user", "root", "set", "GrpTRES=mem=9000")
    findings = sfit(cluster, "doctor", status=1)["findings"]
    cluster.root("sacctmgr", "-i", "modify", "user", "root", "set", "GrpTRES=mem=-1")
    notes = {one["check"]: one["says"] for one in findings if one["level"] == "note"}
    assert "on n2" in notes["leftovers"]
    assert "Root's jobs have limits" in notes["holders"]
    cluster.root("scancel", "-pslurmfit")
    start_unit(cluster, "slurmfit.service")


def test_doctor_names_each_broken_setting(cluster):
    cluster.root("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=0")
    more = "VSizeFactor=110\nInclude hooks.conf"
    with edited(cluster.folder / "etc/slurm.conf", "Include hooks.conf", more):
        restart(cluster, "slurmctld")
        cluster.root("scontrol", "update", "PartitionName=slurmfit", "PriorityTier=5")
        found = problems(cluster)
    cluster.root("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=-1")
    restart(cluster, "slurmctld")
    cluster.root("scontrol", "update", "PartitionName=slurmfit", "PriorityTier=0")
    assert "VSizeFactor" in found["enforcement"]
    assert "must not have PriorityTier=5" in found["partition"]
    assert "AssocMaxSubmitJobLimit" in found["holders"]


def test_doctor_says_if_called_files_are_not_read_or_not_taken_out(cluster):
    with edited(cluster.folder / "etc/slurm.conf", "=slurmfit_called", "=other"):
        assert "lacks PrEpParameters=slurmfit_called" in cluster.root("sh", "-c", "sfit doctor; :")
    with edited(cluster.folder / "etc/job_submit.lua", "-- slurmfit's hook", "-- the site's"):
        assert "Slurm may save it" in problems(cluster)["called"]


def test_doctor_names_each_broken_file(cluster):
    folder, opt = cluster.folder, cluster.folder / OPT
    for_root_alone = folder / "opt/bin/for-root"
    for_root_alone.write_text(f'#!/bin/sh\nexec {INSIDE}/opt/bin/sfit-node "$@"')
    for_root_alone.chmod(0o700)
    (opt / "libexec/epilog").chmod(0o644)
    (opt / "libexec/slurmfit.so").rename(opt / "libexec/away")
    (folder / "system/var/lib/slurmfit").chmod(0o755)
    cluster.root("chmod", "755", "/run/ram")
    upkeep = folder / "system/var/lib/slurmfit/upkeep.json"
    upkeep.write_text('{"format": 1, "ended_at": 0, "steps": []}')
    os.chown(upkeep, cluster.accounts.uids["slurm"], -1)
    node = (f"{INSIDE / OPT}/bin/sfit-node", f"{INSIDE}/opt/bin/for-root")
    with (
        edited(folder / "etc/plugstack.conf", *node),
        edited(folder / "etc/job_submit.site.lua", "function", "funtcion"),
    ):
        found = problems(cluster)
    assert "but users cannot" in found["program"]
    assert "job_submit.site.lua:1:" in found["hook"]
    assert "drains this node" in found["epilog"]
    assert "slurmfit.so: it is missing" in found["plugin"]
    assert "/run/ram" in found["tiers"]
    assert "Others can look" in found["store"]
    assert "days ago" in found["upkeep"]
    upkeep.unlink()
    (opt / "libexec/away").unlink()
    (folder / "system/var/lib/slurmfit").chmod(0o700)
    cluster.root("chmod", "1777", "/run/ram")
    mended = [Path(change["path"]).name for change in sfit(cluster, "install")["changes"]]
    assert mended == ["slurmfit.so", "epilog"]
    assert_doctor_is_soon_content(cluster)


def test_other_hosts_get_only_what_they_need_and_wait_for_the_controller(cluster):
    """Each has a folder and a copy of slurm.conf of its own. The node has no dependencies."""
    code = Path(__file__).parents[2]
    bare = f"import sys; sys.path.append({str(code)!r}); from slurm_plugins.cli.main import main"
    bare = [sys.executable, "-IS", "-c", f"{bare}; sys.exit(main())"]
    wanted = {"backup": "epilog-slurmctld job_submit.lua", "login": "", "node": "epilog"}
    for role, names in wanted.items():
        root = Path("/run", role)
        cluster.root(
            "sh", "-c", f"mkdir {root}; cp /etc/slurm/slurm.conf /etc/slurm/hooks.conf {root}"
        )
        where = ("env", "-u", "SFIT_CONFIG", f"SLURM_CONF={root}/slurm.conf")
        options = (
            f"--root={root}",
            f"--prefix={root}/opt",
            f"--plugin={INSIDE / OPT}/libexec/slurmfit.so",
        )
        cluster.root(
            "sed", "-i", f"s|{INSIDE / OPT}|{root}/opt|", root / "slurm.conf", root / "hooks.conf"
        )
        program = bare if role == "node" else ["sfit"]
        cluster.root(*where, *program, "install", role, *options)
        made = {Path(path).name for path in cluster.root("find", root, "-type", "f").split()}
        hooks = made & {"epilog", "epilog-slurmctld", "job_submit.lua", "slurmfit.service"}
        assert hooks == {*names.split()}
        assert "--stage-in" in cluster.root(*where, "sbatch", "--help")
        done = cluster.call(*where, *program, "uninstall", options[0], user="root")
        assert ("on the controller first" in done.stderr) == bool(names), done.stderr


def test_uninstall_restores_pending_jobs_and_waits_for_running_ones(cluster):
    cluster.run("mkdir", "out")
    job = [JOB[0], "second.sh"]
    (cluster.home / "gate").touch()
    running, pending = submit(cluster, *job, MB=GROWN_MB), submit(cluster, "--hold", *job)
    cluster.script(
        "staged.sh", "mkdir -p out; echo result >out/file; while [ -e gate ]; do sleep 0.2; done"
    )
    staged = submit(cluster, "--stage-out=out", "--stage-room=1M", "staged.sh")
    until(lambda: cluster.explain(staged)["staged"] and cluster.show(running, "State") == "RUNNING")
    assert cluster.memory(running) == cluster.memory(pending) == FLOOR_MB
    before = files(cluster)["etc/slurm.conf"]

    waits = " ".join(sfit(cluster, "uninstall", "--wait=0", status=1)["next"])
    assert f"are cut ({running})" in waits
    assert f"are staged ({staged})" in waits
    assert f"not saved yet ({staged})" in waits
    assert cluster.memory(pending) == cluster.memory(cluster.sbatch("--hold", *job)) == ASKED_MB
    assert files(cluster)["etc/slurm.conf"] == before

    cluster.stop("slurmfit.service")
    (cluster.home / "gate").unlink()
    assert "Run `scontrol reconfigure`." in sfit(cluster, "uninstall", status=1)["next"]
    assert cluster.finish(running) == cluster.finish(staged) == "COMPLETED"
    assert (cluster.home / "out/file").read_text() == "result\n"
    assert_the_sites_hooks_run(cluster, running)
    assert "slurmfit" not in (cluster.folder / "etc/slurm.conf").read_text()


def test_uninstall_keeps_the_epilog_until_slurmd_has_restarted(cluster):
    """A slurmd that still names a deleted Epilog drains its node."""
    if release_in(cluster.root("sinfo", "--version")) < (23, 11):
        pytest.skip("slurmd does not restart to read slurm.conf")
    sfit(cluster, "install", "--epilog", "--force")
    restart(cluster, "slurmctld", "n1", "n2")
    slurmds = cluster.root("pgrep", "-x", "slurmd(-wlm)?").split()
    program = "from slurm_plugins.setup import uninstalling; uninstalling.RESTART_TIMEOUT_S = 0"
    program += "; from slurm_plugins.cli.main import main; exit(main())"
    cluster.root("kill", "-STOP", *slurmds)
    done = cluster.call(sys.executable, "-c", program, "uninstall", "--reconfigure", user="root")
    cluster.root("kill", "-CONT", *slurmds)
    assert (done.returncode, "Restart slurmd" in done.stdout) == (1, True), done
    assert (cluster.folder / OPT / "libexec/epilog").exists()


def test_a_forced_uninstall_lets_a_job_go_on_growing_and_a_second_one_finishes(cluster):
    sfit(cluster, "install")
    cluster.root("sfit", "mode", "enforce")
    cluster.root("scontrol", "reconfigure")
    start_unit(cluster, "slurmfit.service")
    assert_doctor_is_soon_content(cluster)
    job_id = grown_job(cluster)
    cluster.stop("slurmfit.service")
    cluster.stop("slurmfit-node.service")
    steps = sfit(cluster, "uninstall", "--force", "--reconfigure", "--purge")["next"]
    assert f"Cut jobs still run ({job_id})" in steps[0]
    until(lambda: holders(cluster))
    (cluster.home / "stay").unlink()
    assert cluster.attempts(job_id) == ["COMPLETED"]
    until(lambda: not holders(cluster) and not cluster.root("squeue", "-h", "-tCG"))
    sfit(cluster, "uninstall", "--reconfigure")
    until(lambda: "slurmfit" not in cluster.root("sinfo", "--all"))
    assert "slurmfit" not in cluster.root("scontrol", "show", "reservations")


def test_the_files_are_as_they_were_and_slurm_starts_from_them(cluster):
    assert (cluster.folder / "system/var/lib/slurmfit/history.db").exists()
    sfit(cluster, "uninstall", "--purge")
    assert files(cluster) == cluster.as_found
    assert "no record of an install" in sfit(cluster, "uninstall", status=2)
    for daemons in ((), ("slurmctld", "n1", "n2")):
        restart(cluster, *daemons)
        job_id = cluster.sbatch("--wrap=:")
        assert cluster.finish(job_id) == "COMPLETED"
        assert cluster.show(job_id, "admin_comment") == "(null)"
        assert_the_sites_hooks_run(cluster, job_id)
