"""Deletes what has expired, and what is known of forgotten users, while the service runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from predictor.store.history import Forgotten
from predictor.store.retention import KEYS, Eraser, erasing, prune, read_forgotten
from predictor.store.sqlite import Database
from slurm_plugins.store.decisions import DECISIONS

# A decision's id starts with its time in milliseconds, in this many hexadecimal digits.
TIME_DIGITS = 11


@dataclass
class Removed:
    """How many rows of each kind were deleted."""

    jobs: int = 0
    scripts: int = 0
    decisions: int = 0
    reports: int = 0
    queued: int = 0
    """Decisions that were due, and stay because their jobs may be in the queue."""


def remove(
    state_dir: Path, jobs_before: int, scripts_before: int, queued: Callable[[], set[str]]
) -> Removed:
    """`queued` lists the decisions that must stay. It is called only if some are due."""
    removed = Removed(*prune(state_dir, jobs_before, scripts_before))
    forgotten = read_forgotten(state_dir)
    # peaks.db has a retention of its own, and overrides.db is an audit log.
    for name, before in (("staging.db", jobs_before), ("peaks.db", 0)):
        if (state_dir / name).exists():
            with erasing(state_dir / name) as eraser:
                removed.reports += _remove_reports(eraser, forgotten, before, scripts_before)
    if (state_dir / "decisions.db").exists():
        Database(state_dir, DECISIONS).close()  # it may be of an earlier format
        with erasing(state_dir / "decisions.db") as eraser:
            _remove_decisions(eraser, forgotten, jobs_before, scripts_before, queued, removed)
            removed.scripts += _remove_unused_scripts(eraser)
    return removed


def _remove_reports(eraser: Eraser, forgotten: Forgotten, before: int, scripts_before: int) -> int:
    """Watched paths go with scripts. A script whose staging is stopped names none, and stays so."""
    eraser.define("forgotten_until", forgotten.until)
    old, paths_before = "time < :before", "time < max(:before, :scripts_before)"
    expired = {"reports": old, "growth": old, "gains": old, "dependencies": old}
    expired["watched"] = paths_before
    expired["verdicts"] = f"({paths_before} AND state != 'stopped')"
    removed, times = 0, {"before": before, "scripts_before": scripts_before}
    for table in expired.keys() & eraser.find("SELECT name FROM sqlite_master"):
        # A rowid may be taken again between finding and deleting, so this is asked both times.
        due = f"({expired[table]} OR time <= forgotten_until(user))"
        rows = eraser.find(f"SELECT rowid FROM {table} WHERE {due}", **times)
        removed += eraser.change(
            rows, f"DELETE FROM {table} WHERE rowid IN {KEYS} AND {due}", **times
        )
    return removed


def _remove_decisions(
    eraser: Eraser,
    forgotten: Forgotten,
    before: int,
    scripts_before: int,
    list_queued: Callable[[], set[str]],
    removed: Removed,
) -> None:
    due = eraser.find("SELECT id FROM decisions WHERE id < :id", id=_first_id_at(before))
    if forgotten:
        eraser.define("forgotten_until", forgotten.until)
        due += eraser.find(
            """SELECT id FROM decisions WHERE id >= :id AND json_extract(record, '$.job.submit')
            <= forgotten_until(json_extract(record, '$.job.user'))""",
            id=_first_id_at(before),
        )
    with_old_script = eraser.find(
        "SELECT id FROM decisions WHERE id < :id AND script IS NOT NULL",
        id=_first_id_at(scripts_before),
    )
    if not due and not with_old_script:
        return
    queued = list_queued()
    gone = [one for one in due if one not in queued]
    removed.queued = len(due) - len(gone)
    removed.decisions = eraser.change(
        gone,
        f"DELETE FROM changes WHERE decision_id IN {KEYS}",
        f"DELETE FROM decisions WHERE id IN {KEYS}",
    )
    expired = sorted(set(with_old_script).difference(queued, gone))
    eraser.change(expired, f"UPDATE decisions SET script = NULL, called = NULL WHERE id IN {KEYS}")


def _remove_unused_scripts(eraser: Eraser) -> int:
    """A decision that is stored meanwhile may bring one back into use."""
    eraser.define("from_hex", bytes.fromhex)
    (newest,) = eraser.find("SELECT ifnull(max(id), '') FROM decisions")
    used = """SELECT text FROM (
        SELECT id, script AS text FROM decisions UNION ALL SELECT id, called FROM decisions
    ) WHERE text IS NOT NULL"""
    return eraser.change(
        eraser.find(f"SELECT hex(digest) FROM scripts WHERE digest NOT IN ({used})"),
        f"""DELETE FROM scripts WHERE digest IN (SELECT from_hex(value) FROM {KEYS})
        AND digest NOT IN ({used} AND id >= :recent)""",
        recent=newest[:TIME_DIGITS],
    )


def _first_id_at(unix_s: int) -> str:
    return f"{unix_s * 1000:0{TIME_DIGITS}x}"
