"""Trains in a Slurm job. The job gets a copy of the history, and never sees the state directory."""

import hashlib
import json
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from predictor.store.model_files import Training
from predictor.training import train_elsewhere
from slurm_plugins.config import Config
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import submit
from slurm_plugins.upkeep.state_folder import check_private

# The site's own options come later, and win. A job that has not run by tomorrow is of no use.
OPTIONS = ("--nodes=1", "--cpus-per-task=1", "--mem=4G", "--time=2:00:00", "--deadline=now+14hours")
# SQLite needs a local disk. The job also checks the new model, and we follow that result.
SCRIPT = """\
#!/bin/sh
#SFIT off
set -e
umask 077
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
trap 'exit 143' TERM
cp -R {folder}/given/. "$state"
{sfit} --config "$state/slurmfit.toml" --state "$state" train --force {flags}
cp -R "$state/models" {folder}/trained/
touch {folder}/done
"""


def train_by_sbatch(
    state_dir: Path,
    config: Config,
    options: Sequence[str] = (),
    *,
    adapt: bool = False,
    force: bool = False,
    on_submit: Callable[[str], None] = lambda job_id: None,
) -> Training:
    shared = (config.train_dir or state_dir).resolve()
    # Controllers may share the folder, and each must clear up only after itself.
    whose = f"{socket.gethostname()}:{state_dir.resolve()}".encode(errors="replace")
    name = f"sfit-train-{hashlib.sha256(whose).hexdigest()[:8]}"

    @contextmanager
    def run(copy: Path) -> Iterator[Path]:
        if not shared.is_dir():
            raise SfitError(f"{shared}: no such folder; set train_dir to one that the nodes share")
        check_private(shared, state_dir)  # or another user could choose the site's model
        _clear_up(shared, name)  # after a run that was killed
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=shared))
        try:
            script = _write_job_files(folder, copy, config, adapt)
            log = str(folder / "log").replace("%", "%%")
            ours = (f"--job-name={name}", f"--output={log}", "--chdir=/", "--no-requeue")
            job_id = submit.submit(script, [*OPTIONS, *config.train_options, *options, *ours])
            on_submit(job_id)
            state = submit.wait(job_id)
            if state not in ("COMPLETED", "UNKNOWN") or not _is_listed(folder / "done"):
                raise SfitError(f"training job {job_id} ended {state}: {_last_log_line(folder)}")
            yield folder / "trained"
        finally:
            _clear_up(shared, name)

    return train_elsewhere(state_dir, config.sizing, run, adapt, force=force)


def _write_job_files(folder: Path, copy: Path, config: Config, adapt: bool) -> Path:
    """Returns the job's script."""
    shutil.copytree(copy, folder / "given")
    (folder / "trained").mkdir()
    settings = (
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in asdict(config.sizing).items()
    )
    (folder / "given/slurmfit.toml").write_text("".join(settings), encoding="utf-8")
    sfit = config.train_sfit or Path(sys.argv[0]).absolute()
    script = folder / "job.sh"
    words = {"folder": shlex.quote(str(folder)), "sfit": shlex.quote(str(sfit))}
    script.write_text(SCRIPT.format(**words, flags="--adapt" if adapt else ""))
    return script


def _is_listed(path: Path) -> bool:
    """Listing its folder makes NFS drop what it has cached of it."""
    return path in path.parent.iterdir()


def _last_log_line(folder: Path) -> str:
    if not _is_listed(folder / "log"):
        return f"it wrote no log; if the nodes cannot see {folder.parent}, set train_dir"
    lines = (folder / "log").read_text(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("sfit: ") if lines else "its log is empty"


def _clear_up(shared: Path, name: str) -> None:
    submit.cancel_own(name)
    for folder in shared.glob(f"{name}-*"):
        shutil.rmtree(folder, ignore_errors=True)
