"""The scripts that are no longer cut, because they kept failing when they were."""

from pathlib import Path
from typing import NamedTuple

from predictor.errors import PredictorError
from predictor.job import Job
from predictor.past.script_features import valid_unicode
from predictor.past.similarity import NAME_CHARS
from predictor.store.history import HISTORY
from predictor.store.sqlite import Database

# At each start the history is read again, and shows the same failures. They count only once.
_ADD = """INSERT INTO stopped_scripts (user, script_key, name, job_id, since)
    SELECT :user, :key, :name, :job_id, :since WHERE NOT EXISTS (
        SELECT 1 FROM stopped_scripts
        WHERE user = :user AND script_key = :key AND ifnull(lifted >= :since, 1)
    )"""


class StoppedScript(NamedTuple):
    """A script that is no longer cut."""

    id: int
    user: str
    script_key: str
    name: str
    job_id: str
    since: int
    """These three are of the uncut run that settled it."""

    def as_json(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if key != "script_key"}


class StoppedScripts:
    """The table of stopped scripts in history.db. No retention limit applies to it."""

    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir, HISTORY)

    def add(self, script_key: str, last_run: Job) -> bool:
        """False if it is stopped already, or an admin has lifted its stop since that run."""
        texts = {
            "user": last_run.user or "",
            "key": script_key,
            "name": (last_run.name or "")[:NAME_CHARS],
            "job_id": last_run.job_id,
        }
        values = {name: valid_unicode(text) for name, text in texts.items()}
        with self._database.writing() as connection:
            return bool(connection.execute(_ADD, {**values, "since": last_run.end or 0}).rowcount)

    def in_force(self) -> list[StoppedScript]:
        columns = ", ".join(StoppedScript._fields)
        query = f"SELECT {columns} FROM stopped_scripts WHERE lifted IS NULL ORDER BY id"
        return [StoppedScript(*row) for row in self._database.query(query)]

    def stamp(self) -> object:
        """It changes whenever one is added, lifted or deleted."""
        return self._database.query("SELECT max(id), count(*), count(lifted) FROM stopped_scripts")

    def lift(self, stop_id: int, now: int) -> None:
        update = "UPDATE stopped_scripts SET lifted = max(?, since) WHERE id = ? AND lifted IS NULL"
        with self._database.writing() as connection:
            if not connection.execute(update, (now, stop_id)).rowcount:
                raise PredictorError(f"no stopped script has the id {stop_id}; see sfit stopped")

    def close(self) -> None:
        self._database.close()
