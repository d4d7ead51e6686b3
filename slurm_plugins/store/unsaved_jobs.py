"""In staging.db: the attempts whose files each node has yet to save, for their dependents."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, Field

from predictor.store.sqlite import Database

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


class Awaited(BaseModel):
    """The jobs that `sfit-node wait` asks about: those that match any of these."""

    ids: frozenset[str]
    job_name: str | None
    ticket: str | None


class UnsavedJobs:
    """Each node's list of them."""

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

    def of_user(self, uid: int, which: Awaited, live_nodes: Collection[str]) -> dict[str, bool]:
        """That user's runs that are awaited, and whether it is no use to wait for each."""
        rows = self._database.query("SELECT * FROM unsaved WHERE uid = ?", uid)
        return {
            run: bool(is_given_up) or node not in live_nodes
            for node, run, _, job_id, name, ticket, is_given_up in rows
            if name == which.job_name or ticket == which.ticket or which.ids & {*_ids(run, job_id)}
        }

    def among(
        self, ids: Collection[str], uid: int, job_name: str | None, live_nodes: Collection[str]
    ) -> dict[str, bool]:
        """Each run, and whether it is among `ids`. The others are that user's of that name."""
        found = {}
        for node, run, owner, job_id, name, *_ in self._database.query("SELECT * FROM unsaved"):
            is_named = any(one in ids for one in _ids(run, job_id))
            if node in live_nodes and (is_named or (owner, name) == (uid, job_name)):
                found[run] = is_named
        return found


def _ids(run: str, job_id: str) -> tuple[str, str, str]:
    """What a dependency may call it: its own id, `ARRAY_TASK`, or its array's id."""
    return run.removeprefix("job").partition(".")[0], job_id, job_id.partition("_")[0]
