"""`make demo`: the same jobs on stock Slurm and under slurmfit, side by side."""

import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from predictor import History
from slurm_plugins.errors import SfitError
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, have_ended, sandbox, states, submit, wait_for
from slurm_plugins.sandbox.files import NODE_MB, ROOT, with_settings
from slurm_plugins.sandbox.invented_past import TASKS, invented_jobs, script_for, work_program

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUEUE_JOBS = 24
PAST_JOBS = 1200
QUEUE = "squeue --all --Format=JobID:7,Name:10,UserName:7,State:11,MinMemory"
SCRIPT = """#!/bin/sh
#SBATCH --mem=4G
echo "reading $(cat input-mb) MB, with a limit of $SLURM_MEM_PER_NODE MB"
python3 -c 'import time; table = b"x" * (int(open("input-mb").read()) << 20); time.sleep(4)'
echo "finished"
"""
PINNED_MB = 256


def heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}")


def show(cluster: Sandbox, command: str, user: str | None = None) -> None:
    print(f"  $ {command}")
    for line in call(cluster, "sh", "-c", command, user=user).splitlines():
        print(f"    {line}".rstrip())


def finish(cluster: Sandbox, job_ids: list[str]) -> None:
    wait_for("jobs to end", lambda: have_ended(states(cluster, job_ids)))
    if set(states(cluster, job_ids)) != {"COMPLETED"}:
        raise SfitError(f"jobs ended as {', '.join(states(cluster, job_ids))}")


def action(cluster: Sandbox, *question: str) -> str:
    return str(json.loads(call(cluster, "sfit", *question, "--json"))["action"])


def learn(stock: Sandbox, ours: Sandbox) -> None:
    heading("1. A script asks for 4 GB and uses about 100 MB. Its first three runs get 4 GB.")
    show(ours, "cat job.sh")
    on_stock = submit(stock, "job.sh", 3)
    finish(ours, submit(ours, "job.sh", 3))
    finish(stock, on_stock)
    wait_for("the history", lambda: action(ours, "predict", "job.sh") == "cut")
    show(ours, "sfit predict job.sh")


def race(stock: Sandbox, ours: Sandbox) -> None:
    heading(f"2. The same {QUEUE_JOBS} x `sbatch job.sh`, on both clusters.")
    began = time.monotonic()
    clusters = {"stock Slurm": stock, "with slurmfit": ours}
    ids = {name: submit(cluster, "job.sh", QUEUE_JOBS) for name, cluster in clusters.items()}
    most = dict.fromkeys(clusters, 0)
    took_s: dict[str, float] = {}

    def both_are_done() -> bool:
        for name, cluster in clusters.items():
            now = states(cluster, ids[name])
            most[name] = max(most[name], now.count("RUNNING"))
            if have_ended(now):
                took_s.setdefault(name, time.monotonic() - began)
        return len(took_s) == len(clusters)

    wait_for("both queues", both_are_done)
    print(f"  {'':15}{'booked':>9}{'at once':>10}{'all done':>11}")
    for name, cluster in clusters.items():
        finish(cluster, ids[name])
        request = call(cluster, "squeue", "-h", "-t", "all", "-o", "%m", "-j", ids[name][0])
        print(f"  {name:15}{request:>9}{most[name]:>10}{took_s[name]:>9.0f} s")


def replay(stock: Sandbox) -> None:
    heading("3. Before you install: the stock cluster's own accounting predicts that gain.")
    states_shown = ("sacct", "--noheader", "--format=State")
    wait_for("accounting", lambda: set(call(stock, *states_shown).split()) == {"COMPLETED"})
    show(stock, "sfit replay")


def grow(ours: Sandbox) -> None:
    heading("4. The input grows, and the job outgrows its booking. It gets more as it runs.")
    show(ours, "echo 700 >input-mb")
    (job_id,) = submit(ours, "job.sh")
    wait_for("a holder", lambda: "SUSPENDED" in call(ours, "sh", "-c", QUEUE, user=ours.admin))
    show(ours, QUEUE, ours.admin)
    finish(ours, [job_id])
    show(ours, f"cat slurm-{job_id}.out")
    wait_for("accounting", lambda: "COMPLETED" in call(ours, "sfit", "explain", job_id))
    show(ours, f"sfit explain {job_id}")


def wait(ours: Sandbox) -> None:
    heading("5. The same on a full node. The job waits for memory, and gets that time back.")
    show(ours, "echo 2000 >input-mb")
    print("  slurmfit has learned from that run, so here an admin keeps the booking small.")
    show(ours, f"sfit override add --pin={PINNED_MB}M --name=waits --reason=demo", ours.admin)
    (job_id,) = submit(ours, "--hold --job-name=waits --nodelist=n1 --time=10 job.sh")
    fill = f"SFIT=off sbatch --nodelist=n1 --mem={NODE_MB - PINNED_MB} --wrap='sleep 10'"
    show(ours, fill)
    wait_for("a full node", lambda: "RUNNING" in call(ours, "squeue", "--format=%T"))
    call(ours, "scontrol", "release", job_id)
    finish(ours, [job_id])
    show(ours, f"cat slurm-{job_id}.out")


def size_a_new_script(ours: Sandbox) -> None:
    heading(f"6. A script that has never run, sized from {PAST_JOBS:,} invented past jobs.")
    install_encoder(ours)
    (ours.folder / "opt/bin/work").write_text(work_program())
    (ours.folder / "opt/bin/work").chmod(0o755)
    users = [ours.user, "user3", "user4", "user5"]
    with History(ours.folder / "slurmfit") as history:
        history.add(invented_jobs(PAST_JOBS, users, int(time.time()) - 3600))
    show(ours, "sfit train", ours.admin)
    (ours.home / "new.sh").write_text(script_for(list(TASKS)[4], "demo"))
    show(ours, "cat new.sh")
    (job_id,) = submit(ours, "--hold --mem=8G --job-name=job.sh new.sh")
    print("  It waits in the queue while the encoder reads it, well away from slurmctld's locks.")
    wait_for("the model's size", lambda: action(ours, "explain", job_id) == "cut", patience_s=120)
    call(ours, "scontrol", "release", job_id)
    finish(ours, [job_id])
    wait_for("accounting", lambda: "COMPLETED" in call(ours, "sfit", "explain", job_id))
    show(ours, f"sfit explain {job_id}")


def install_encoder(ours: Sandbox) -> None:
    """From out here, as the sandbox has no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    print(f"  Fetching {ENCODER} (90 MB), to run on the CPU.")
    disable_progress_bars()
    try:
        files = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(ENCODER, local_dir=ours.folder / "opt/minilm", allow_patterns=files)
    except OSError as error:
        print(f"  That failed ({type(error).__name__}), so hashed tokens stand in for it.")
        return
    config = ours.folder / "etc/slurmfit.toml"
    config.write_text(with_settings(config.read_text(), {"encoder": f"{ROOT}/opt/minilm"}))


def main() -> None:
    began = time.monotonic()
    print("Starting two real Slurm clusters, each of two nodes with 16 GB, in a temporary folder.")
    with (
        tempfile.TemporaryDirectory(prefix="slurmfit-demo-") as folder,
        sandbox(Path(folder, "stock"), stock=True) as stock,
        sandbox(Path(folder, "slurmfit")) as ours,
    ):
        for cluster in (stock, ours):
            call(cluster, "sh", "-c", "cat >job.sh; echo 100 >input-mb", stdin=SCRIPT)
        learn(stock, ours)
        race(stock, ours)
        replay(stock)
        grow(ours)
        wait(ours)
        size_a_new_script(ours)
    heading(f"Done in {time.monotonic() - began:.0f} s. Both clusters are gone.")
    print("For one of your own: .venv/bin/sfit sandbox up DIR")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except SfitError as problem:
        sys.exit(f"demo: {problem}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
