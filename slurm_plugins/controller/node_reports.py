"""peaks.db: what the nodes' agents have measured lately, and when each last spoke."""

import json
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from slurm_plugins.controller.database import Database
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.site import user_name

SCHEMA = """
CREATE TABLE reports (
    job_id INTEGER NOT NULL, node TEXT NOT NULL, began INTEGER NOT NULL, user TEXT NOT NULL,
    time INTEGER NOT NULL, record TEXT NOT NULL, UNIQUE (job_id, node, record)
);
CREATE INDEX reports_by_time ON reports (time);
CREATE TABLE nodes (name TEXT PRIMARY KEY, trouble TEXT NOT NULL, heard INTEGER NOT NULL);
"""
# A job's first steps on a node may end long before it does.
KEPT_S = 30 * 86_400
# Slurm's times are whole seconds, and the node's clock is only set against ours over a network.
SLACK_S = 1

Amount = Annotated[float, Field(ge=0, lt=2**50)]
NodeName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class Report(BaseModel):
    """See node/stay.py."""

    job_id: int = Field(ge=0, lt=2**32)
    uid: int = Field(ge=0, lt=2**32)
    node: NodeName
    began: int = Field(ge=0, lt=2**40)
    steps: int = Field(ge=1)
    is_whole: bool = True
    source: Literal["kernel", "sampled", "proc"]
    peak_mb: Amount
    needed_mb: Amount = 0
    refaulted_mb: Amount = 0
    stalled_s: Amount = 0
    vram_mb: list[Amount] = []
    reserves_vram: bool = False


class Delivery(BaseModel):
    """See node/courier.py. One bad report must not hold up the outbox, so they are read singly."""

    sent: Amount
    plugins: dict[NodeName, Annotated[str, Field(max_length=1024)]]
    reports: list[object] = []
    has_more: bool = False
    strained: list[Report] = []


class Heard(NamedTuple):
    trouble: str
    """With its plugin."""
    time: int
    """When it last had nothing more to report."""


class NodeReports:
    def __init__(self, state_dir: Path, *, writable: bool = False) -> None:
        self._database = Database(state_dir / "peaks.db", [SCHEMA], writable=writable)
        with self._database.transaction() as database:
            rows = database.execute("SELECT name, trouble, heard FROM nodes").fetchall()
        self.nodes = {name: Heard(trouble, heard) for name, trouble, heard in rows}

    def take(self, message: object, now: float) -> Delivery:
        """To take the same delivery twice changes nothing."""
        try:
            delivery = Delivery.model_validate(message)
        except ValidationError as error:
            raise SfitError(f"not a node's report: {error.errors()[0]['msg']}") from None
        behind_s = round(now - delivery.sent)
        rows = [
            (one.job_id, one.node, one.began + behind_s, user_name(one.uid), int(now), _text(one))
            for one in filter(None, map(_report, delivery.reports))
        ]
        nodes = {
            name: Heard(trouble, self._heard(name) if delivery.has_more else int(now))
            for name, trouble in delivery.plugins.items()
        }
        with self._database.transaction() as database:
            database.executemany("INSERT OR IGNORE INTO reports VALUES (?, ?, ?, ?, ?, ?)", rows)
            states = [(name, *heard) for name, heard in nodes.items()]
            database.executemany("REPLACE INTO nodes VALUES (?, ?, ?)", states)
        self.nodes = self.nodes | nodes
        return delivery

    def of(self, raw_id: int, user: str, start: int, end: int) -> list[Report]:
        """Those of one attempt."""
        query = "SELECT record FROM reports WHERE job_id = ? AND user = ? AND began BETWEEN ? AND ?"
        with self._database.transaction() as database:
            rows = database.execute(
                query, (raw_id, user, start - SLACK_S, end + SLACK_S)
            ).fetchall()
        return [Report.model_validate_json(text) for (text,) in rows]

    def tidy(self, now: int) -> None:
        with self._database.transaction() as database:
            database.execute("DELETE FROM reports WHERE time < ?", (now - KEPT_S,))
        self._database.checkpoint()

    def _heard(self, node: str) -> int:
        return self.nodes[node].time if node in self.nodes else 0


def _report(fields: object) -> Report | None:
    try:
        return Report.model_validate(fields)
    except ValidationError:
        return None


def _text(report: Report) -> str:
    return json.dumps(report.model_dump(exclude_defaults=True), separators=(",", ":"))
