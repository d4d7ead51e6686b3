"""overrides.db: the overrides, the mode that an admin has set, and a log of each change to them.

The service and `sfit` may both write it, so that overrides can be changed with no service.
"""

import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from predictor.store.sqlite import Database
from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.overrides import Override
from slurm_plugins.store import service_schema

TABLES = """
CREATE TABLE overrides (
    id INTEGER PRIMARY KEY AUTOINCREMENT, record TEXT NOT NULL, expires INTEGER, removed INTEGER
);
CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time INTEGER NOT NULL, author TEXT NOT NULL,
    action TEXT NOT NULL, subject TEXT NOT NULL, reason TEXT NOT NULL
);
"""
# Each change is on the disk before the command that made it ends.
OVERRIDES = service_schema(file="overrides.db", tables=TABLES, pragmas="")
# Each may be tried against a job while slurmctld waits.
MOST_IN_FORCE = 2000
IN_FORCE = "removed IS NULL AND (expires IS NULL OR expires > ?)"


class OverrideStore:
    """Reads and changes the overrides and the mode, and logs each change."""

    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir, OVERRIDES)

    def add(self, override: Override, author: str, now: int) -> Override:
        if override.expires is not None and override.expires <= now:
            raise SfitError("--expires is in the past")
        override = override.model_copy(update={"id": 0, "author": author, "created": now})
        with self._database.writing() as database:
            count = database.execute(f"SELECT count(*) FROM overrides WHERE {IN_FORCE}", (now,))
            if count.fetchone()[0] >= MOST_IN_FORCE:
                raise SfitError(f"{MOST_IN_FORCE} overrides are in force; remove some first")
            row = (json.dumps(override.as_json()), override.expires)
            new_id = database.execute("INSERT INTO overrides VALUES (NULL, ?, ?, NULL)", row)
            _log(database, now, author, "add", str(new_id.lastrowid), override.reason)
        return override.model_copy(update={"id": new_id.lastrowid})

    def remove(self, override_id: int, author: str, reason: str, now: int) -> None:
        update = f"UPDATE overrides SET removed = ? WHERE id = ? AND {IN_FORCE}"
        with self._database.writing() as database:
            if not database.execute(update, (now, override_id, now)).rowcount:
                raise SfitError(f"no override {override_id} is in force; see sfit override list")
            _log(database, now, author, "remove", str(override_id), reason)

    def in_force(self, now: int) -> list[Override]:
        return self._select(IN_FORCE, now)

    def with_ids(self, ids: Iterable[int]) -> list[Override]:
        """Whether or not they are still in force."""
        return self._select("id IN (SELECT value FROM json_each(?))", json.dumps(list(ids)))

    def set_mode(self, mode: Mode | None, author: str, reason: str, now: int) -> None:
        """None hands the choice back to the configuration."""
        with self._database.writing() as database:
            _log(database, now, author, "mode", mode or "default", reason)

    def mode(self) -> Mode | None:
        query = "SELECT subject FROM audit WHERE action = 'mode' ORDER BY id DESC LIMIT 1"
        ((mode,),) = self._database.query(query) or [("default",)]
        return None if mode == "default" else Mode(mode)

    def stamp(self, now: int) -> tuple[int, int]:
        """It changes whenever anything is added, removed or set, or expires."""
        query = f"SELECT (SELECT max(id) FROM audit), count(*) FROM overrides WHERE {IN_FORCE}"
        ((last, count),) = self._database.query(query, now)
        return last, count

    def audit(self, most: int) -> list[dict[str, Any]]:
        """The latest entries, oldest first."""
        keys = ("time", "author", "action", "subject", "reason")
        query = f"SELECT {', '.join(keys)} FROM audit ORDER BY id DESC LIMIT ?"
        rows = self._database.query(query, most)
        entries = [dict(zip(keys, row, strict=True)) for row in reversed(rows)]
        ids = (int(entry["subject"]) for entry in entries if entry["action"] != "mode")
        known = {str(override.id): override.as_json() for override in self.with_ids(ids)}
        return [entry | {"override": known.get(entry["subject"])} for entry in entries]

    def _select(self, condition: str, value: object) -> list[Override]:
        query = f"SELECT id, record FROM overrides WHERE {condition} ORDER BY id"
        rows = self._database.query(query, value)
        return [Override.model_validate(json.loads(text) | {"id": key}) for key, text in rows]


def _log(database: sqlite3.Connection, now: int, *entry: str) -> None:
    database.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)", (now, *entry))
