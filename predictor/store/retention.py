"""Takes old jobs, old scripts and forgotten users out of the history."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from predictor.store.history import HISTORY, Forgotten
from predictor.store.sqlite import KEYS, Database, Eraser, erasing

# A job whose record has no time at all never expires.
_ENDED = 'coalesce("end", start, submit)'
_SUBMITTED = 'coalesce(submit, start, "end", 0)'


class Pruned(NamedTuple):
    """How many jobs and scripts were deleted."""

    jobs: int
    scripts: int


def forgotten(state_dir: Path) -> Forgotten:
    with closing(Database(state_dir, HISTORY)) as database:
        return Forgotten(database.query(Forgotten.QUERY))


def note_forgotten(state_dir: Path, users: Iterable[tuple[bytes, int]]) -> None:
    """From now on their earlier jobs are turned away, and the next `prune` deletes those stored."""
    with closing(Database(state_dir, HISTORY)) as database, database.writing() as connection:
        connection.executemany("INSERT INTO forgettings (user_sha256, until) VALUES (?, ?)", users)


def prune(state_dir: Path, jobs_before: int = 0, scripts_before: int = 0) -> Pruned:
    """Delete the jobs that ended before one time, and the text of scripts last run before another.

    What was read from a script stays, so its history still sizes it. If this is cut short, the
    next call finishes the work.
    """
    with closing(Database(state_dir, HISTORY)) as database, erasing(database.path) as eraser:
        unfinished = eraser.find("SELECT id FROM forgettings WHERE NOT done")
        eraser.define("forgotten_until", Forgotten(database.query(Forgotten.QUERY)).until)
        to_delete = f"{_ENDED} < :before"
        if unfinished:
            to_delete += f" OR {_SUBMITTED} <= forgotten_until(user)"
        ids = eraser.find(f"SELECT id FROM jobs WHERE {to_delete}", before=jobs_before)
        jobs = eraser.change(ids, f"DELETE FROM jobs WHERE id IN {KEYS}")
        scripts = _prune_scripts(eraser, scripts_before)
        stops = eraser.find("SELECT id FROM stopped_scripts WHERE since <= forgotten_until(user)")
        eraser.change(stops, f"DELETE FROM stopped_scripts WHERE id IN {KEYS}")
        eraser.change(unfinished, f"UPDATE forgettings SET done = 1 WHERE id IN {KEYS}")
    return Pruned(jobs, scripts)


def _prune_scripts(eraser: Eraser, before: int) -> int:
    """Users may share a script, and a job that is stored meanwhile may bring one back into use."""
    (newest,) = eraser.find("SELECT ifnull(max(id), 0) FROM jobs")
    users = "SELECT script_id FROM jobs WHERE script_id IS NOT NULL"
    still_idle = f"id IN {KEYS} AND id NOT IN ({users} AND jobs.id > :newest)"
    unused = eraser.find(f"SELECT id FROM scripts WHERE id NOT IN ({users})")
    count = eraser.change(unused, f"DELETE FROM scripts WHERE {still_idle}", newest=newest)
    expired = eraser.find(
        f"""SELECT id FROM scripts
        WHERE id NOT IN ({users} AND ifnull({_ENDED} >= :before, 1)) AND text != ''""",
        before=before,
    )
    blank = f"UPDATE scripts SET text = '' WHERE {still_idle}"
    return count + eraser.change(expired, blank, newest=newest)
