"""In staging.db: the attempts whose files each node has yet to save, and who follows them."""

from collections.abc import Collection, Mapping, Set

from pydantic import BaseModel, Field

from predictor.store.sqlite import Database
from slurm_plugins.slurm.site import user_name

TABLES = """
CREATE TABLE unsaved (
    node TEXT NOT NULL, run TEXT NOT NULL, uid INTEGER NOT NULL, job_id TEXT NOT NULL,
    job_name TEXT NOT NULL
);
CREATE INDEX unsaved_by_node ON unsaved (node);
"""
WAITERS = """
ALTER TABLE unsaved ADD COLUMN ticket TEXT NOT NULL DEFAULT '';
ALTER TABLE unsaved ADD COLUMN is_given_up INTEGER NOT NULL DEFAULT 0;
"""
# Only those that `scontrol update` has set. `follows` is a job's id, or `singleton`.
DEPENDENCIES = """
CREATE TABLE dependencies (
    user TEXT NOT NULL, job_id TEXT NOT NULL, follows TEXT NOT NULL, time INTEGER NOT NULL,
    UNIQUE (user, job_id, follows)
);
"""
# Each user's latest. Past these, the oldest go, so that nobody can fill the disk.
DEPENDENCIES_A_USER = 50_000


class Unsaved(BaseModel):
    """An attempt that has ended, and whose files are not saved yet."""

    run: str = Field(pattern=r"^job[0-9]+\.[0-9]+\.[\w.-]+$")
    uid: int = Field(ge=0, lt=2**32)
    job_id: str
    job_name: str
    ticket: str = ""
    """By which `sbatch --wait` knows the job."""
    is_given_up: bool = False
    """Saving has failed for so long that the job is no longer kept COMPLETING."""


class UnsavedJobs:
    """Each node's list of them, and the dependencies that were set after a job's submission."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def take(self, by_node: Mapping[str, list[Unsaved]]) -> None:
        """A node sends its whole list, so a message that was lost does no lasting harm."""
        with self._database.writing() as database:
            for node, jobs in by_node.items():
                database.execute("DELETE FROM unsaved WHERE node = ?", (node,))
                rows = [(node, *one.model_dump().values()) for one in jobs]
                database.executemany("INSERT INTO unsaved VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def note_saved(self, run: str) -> None:
        with self._database.writing() as database:
            database.execute("DELETE FROM unsaved WHERE run = ?", (run,))

    def related_to(self, uid: int, ids: Set[str]) -> list[tuple[Unsaved, bool]]:
        """That user's attempts, and others' that `ids` names. Each with whether it is named."""
        keys, found = list(Unsaved.model_fields), []
        for row in self._database.query(f"SELECT {', '.join(keys)} FROM unsaved"):
            run, owner, job_id, *_ = row
            if (is_named := not ids.isdisjoint(_names(run, job_id))) or owner == uid:
                found.append((Unsaved(**dict(zip(keys, row, strict=True))), is_named))
        return found

    def add_dependencies(self, updates: Collection[tuple[int, str, str]], now: int) -> None:
        """Each is a uid, its job, and one job that this now follows.

        A job's earlier dependencies stay, because Slurm may yet refuse the update.
        """
        users = {uid: user_name(uid) for uid in {uid for uid, _, _ in updates}}
        rows = ((users[uid], job, follows, now) for uid, job, follows in updates)
        with self._database.writing() as database:
            database.executemany("REPLACE INTO dependencies VALUES (?, ?, ?, ?)", rows)
            database.executemany(
                """DELETE FROM dependencies WHERE rowid IN (SELECT rowid FROM dependencies
                   WHERE user = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)""",
                [(user, DEPENDENCIES_A_USER) for user in users.values()],
            )

    def added_to(self, uid: int, job_ids: Collection[str]) -> set[str]:
        query = "SELECT follows FROM dependencies WHERE user = ? AND job_id = ?"
        rows = (row for one in job_ids for row in self._database.query(query, user_name(uid), one))
        return {follows for (follows,) in rows}


def _names(run: str, job_id: str) -> tuple[str, str, str]:
    """What a dependency may call it: its own id, `ARRAY_TASK`, or its array's id."""
    return run.removeprefix("job").partition(".")[0], job_id, job_id.partition("_")[0]
