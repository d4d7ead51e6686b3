"""peaks.db: what the nodes' agents have measured lately, their status, and stranded cores."""

import json
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from predictor.store.sqlite import Database
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.node_reports import Amount, GrowthReport, NodeName, PeakReport
from slurm_plugins.slurm.site import user_name
from slurm_plugins.store import service_schema
from slurm_plugins.store.unsaved_jobs import Unsaved

TABLES = """
CREATE TABLE reports (
    job_id INTEGER NOT NULL, node TEXT NOT NULL, began INTEGER NOT NULL, user TEXT NOT NULL,
    time INTEGER NOT NULL, record TEXT NOT NULL, UNIQUE (job_id, node, record)
);
CREATE INDEX reports_by_time ON reports (time);
CREATE TABLE nodes (name TEXT PRIMARY KEY, trouble TEXT NOT NULL, heard INTEGER NOT NULL);
"""
GROWTH = """
ALTER TABLE nodes ADD COLUMN growth TEXT;
CREATE TABLE growth (
    job_id INTEGER NOT NULL, node TEXT NOT NULL, began_by_node INTEGER NOT NULL,
    began INTEGER NOT NULL, user TEXT NOT NULL, time INTEGER NOT NULL, waited_s REAL NOT NULL,
    record TEXT NOT NULL, PRIMARY KEY (job_id, node, began_by_node)
);
CREATE INDEX growth_by_time ON growth (time);
"""
# A row for each quarter of an hour, which names nobody and is kept for ever.
CORES = """
CREATE TABLE cores (time INTEGER PRIMARY KEY, core_s REAL NOT NULL, stranded_core_s REAL NOT NULL);
"""
QUARTER_S = 900
PEAKS = service_schema(file="peaks.db", tables=TABLES, migrations=(GROWTH, CORES))
# A wait only gets longer, so a report with a shorter one is an old one that was sent again.
PUT_GROWTH = """
INSERT INTO growth VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (job_id, node, began_by_node)
DO UPDATE SET time = excluded.time, waited_s = excluded.waited_s, record = excluded.record
WHERE excluded.waited_s >= waited_s AND excluded.record != record
"""
# A job's first steps on a node may end long before it does.
KEPT_S = 30 * 86_400
# Slurm's times are whole seconds, and the node's clock is only set against ours over a network.
SLACK_S = 1

Model = TypeVar("Model", bound=BaseModel)
Sentence = Annotated[str, AfterValidator(lambda text: text[:1024])]


class GrowthStatus(BaseModel):
    """A node's pool of cut jobs, as it is now."""

    probe: Sentence = ""
    """Why its kernel cannot hold a job under cgroup v2, if it cannot."""
    jobs: int = Field(default=0, ge=0)
    waiting: int = Field(default=0, ge=0)
    held_mb: Amount = 0
    gated: bool = False
    trouble: Sentence = ""


class AgentMessage(BaseModel):
    """What an agent sends; see node/agent/outbox.py. A bad report does not hold up the others."""

    sent: Amount
    plugins: dict[NodeName, Annotated[str, Field(max_length=1024)]]
    reports: list[object] = []
    has_more: bool = False
    strained: list[PeakReport] = []
    growth: dict[NodeName, GrowthStatus] = {}
    unsaved: dict[NodeName, list[Unsaved]] = {}

    @cached_property
    def peak_reports(self) -> list[PeakReport]:
        return _valid(PeakReport, self.reports)

    @cached_property
    def growth_reports(self) -> list[GrowthReport]:
        return _valid(GrowthReport, self.reports)


class NodeStatus(NamedTuple):
    """What a node's agent last said of its plugin and its cut jobs."""

    trouble: str
    """With its plugin."""
    time: int
    """When it last had nothing more to report."""
    growth: GrowthStatus | None = None
    """An agent of a release without growth sends none."""


class PeakReports:
    """Stores agents' reports, and finds those of one attempt."""

    def __init__(self, state_dir: Path, *, create: bool = False) -> None:
        self._database = Database(state_dir, PEAKS, create=create)
        rows = self._database.query("SELECT name, trouble, heard, growth FROM nodes")
        self.nodes = {
            name: NodeStatus(trouble, heard, growth and GrowthStatus.model_validate_json(growth))
            for name, trouble, heard, growth in rows
        }

    def take(self, message: object, now: float) -> AgentMessage:
        """To take the same delivery twice changes nothing."""
        try:
            delivery = AgentMessage.model_validate(message)
        except ValidationError as error:
            raise SfitError(f"not a node's report: {error.errors()[0]['msg']}") from None
        behind_s = round(now - delivery.sent)
        rows = [
            (one.job_id, one.node, one.began + behind_s, user_name(one.uid), int(now), _text(one))
            for one in delivery.peak_reports
        ]
        grown = [_growth_row(one, behind_s, int(now)) for one in delivery.growth_reports]
        nodes = {
            name: NodeStatus(
                trouble,
                self._heard(name) if delivery.has_more else int(now),
                delivery.growth.get(name),
            )
            for name, trouble in delivery.plugins.items()
        }
        with self._database.writing() as database:
            database.executemany("INSERT OR IGNORE INTO reports VALUES (?, ?, ?, ?, ?, ?)", rows)
            database.executemany(PUT_GROWTH, grown)
            states = [(n, why, at, pool and _text(pool)) for n, (why, at, pool) in nodes.items()]
            database.executemany("REPLACE INTO nodes VALUES (?, ?, ?, ?)", states)
        self.nodes = self.nodes | nodes
        return delivery

    def of(self, raw_id: int, user: str, start: int, end: int) -> list[PeakReport]:
        """Those of one attempt."""
        query = "SELECT record FROM reports WHERE job_id = ? AND user = ? AND began BETWEEN ? AND ?"
        rows = self._database.query(query, raw_id, user, start - SLACK_S, end + SLACK_S)
        return [PeakReport.model_validate_json(text) for (text,) in rows]

    def growth_of(self, raw_id: int, user: str, start: int, end: int | None) -> GrowthReport | None:
        """The latest of one attempt, if it could grow. A running job's wait counts up to now."""
        query = """SELECT record, time FROM growth
            WHERE job_id = ? AND user = ? AND began BETWEEN ? AND ? ORDER BY began DESC"""
        now = int(time.time())
        values = (raw_id, user, start - SLACK_S, (end or now) + SLACK_S)
        if not (rows := self._database.query(query, *values)):
            return None
        record, reported = rows[0]
        report = GrowthReport.model_validate_json(record)
        if report.is_waiting and not end:
            report.waited_s += max(now - reported, 0)
        return report

    def add_cores(self, now: int, core_s: float, stranded_core_s: float) -> None:
        upsert = """INSERT INTO cores VALUES (?, ?, ?) ON CONFLICT (time) DO UPDATE SET
            core_s = core_s + excluded.core_s,
            stranded_core_s = stranded_core_s + excluded.stranded_core_s"""
        with self._database.writing() as database:
            database.execute(upsert, (now - now % QUARTER_S, core_s, stranded_core_s))

    def tidy(self, now: int) -> None:
        with self._database.writing() as database:
            database.execute("DELETE FROM reports WHERE time < ?", (now - KEPT_S,))
            database.execute("DELETE FROM growth WHERE time < ?", (now - KEPT_S,))
        self._database.checkpoint()

    def _heard(self, node: str) -> int:
        return self.nodes[node].time if node in self.nodes else 0


def _valid(model: type[Model], reports: list[object]) -> list[Model]:
    valid = []
    for fields in reports:
        with suppress(ValidationError):
            valid.append(model.model_validate(fields))
    return valid


def _growth_row(one: GrowthReport, behind_s: int, now: int) -> tuple[object, ...]:
    key = (one.job_id, one.node, one.began)
    return (*key, one.began + behind_s, user_name(one.uid), now, one.waited_s, _text(one))


def _text(report: BaseModel) -> str:
    return json.dumps(report.model_dump(exclude_defaults=True), separators=(",", ":"))
