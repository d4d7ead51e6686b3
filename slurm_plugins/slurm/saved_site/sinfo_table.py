"""Reads sinfo's tables, whichever columns and separator its --format named."""

import math
import re
from itertools import pairwise

from slurm_plugins.slurm.accounting.cells import host_count
from slurm_plugins.slurm.saved_site.records import Records

COLUMNS = (
    "NODELIST", "HOSTNAMES", "PARTITION", "NODES", "CPUS", "CPUS(A/I/O/T)", "S:C:T", "MEMORY",
    "GRES", "STATE", "OVERSUBSCRIBE",
)  # fmt: skip
# A narrow column cuts its heading short.
SHORTEST_HEADING = 5
# How sinfo shows a node that starts no job, in its long and short forms.
_OUT_OF_USE = re.compile(r"down|drain|drng|fail|fut|unk|inval", re.IGNORECASE)
_NO_PARTITION = ("", "n/a", "(null)")


class SinfoTable:
    """The columns of one table."""

    def __init__(self, header: str) -> None:
        self._separator = next((mark for mark in "|\t;," if mark in header), "")
        self._edges = [word.start() for word in re.finditer(r"\S+", header)]
        self._names = [_column(heading) for heading in self._split(header)]
        self._rows = 0

    @classmethod
    def headed_by(cls, line: str) -> "SinfoTable | None":
        if not re.search("NODEL|HOSTN|NODES", line, re.IGNORECASE):
            return None
        table = cls(line)
        known = set(table._names) & set(COLUMNS)
        is_header = len(known) > 1 and not known.isdisjoint(("NODELIST", "HOSTNAMES", "NODES"))
        return table if is_header else None

    def read(self, line: str, records: Records) -> None:
        """Raises ValueError. A line with no number in it is no row: a rule, or a prompt."""
        if not re.search(r"\d", line) or _is_remark(line):
            return
        cells = self._cells(line)
        # Of two columns with one heading, as in `-o %all`, the first counts.
        row = dict(reversed([*zip(self._names, cells, strict=False)]))
        hosts = row.get("NODELIST", row.get("HOSTNAMES"))
        if hosts in ("Total", "TOTAL"):  # a spreadsheet's sum
            return
        if hosts is None:
            self._rows += 1
            hosts = f"row{self._rows}-[1-{row['NODES']}]"
            records.notes.append("it names no nodes, so one in two partitions counts twice")
        values = {"CPUTot": _cpus(row), "RealMemory": row.get("MEMORY"), "Gres": row.get("GRES")}
        if any(str(value).endswith("+") for value in values.values()):
            raise ValueError("nodes of several sizes share this row")
        if state := row.get("STATE"):
            values["State"] = "DOWN" if _OUT_OF_USE.match(state) else "IDLE"
        partition = row.get("PARTITION", "").rstrip("*")
        partition = "" if partition in _NO_PARTITION else partition
        records.add_nodes(hosts, {k: v for k, v in values.items() if v is not None}, partition)
        if partition in records.partitions and "OVERSUBSCRIBE" in row:
            records.partitions[partition]["OverSubscribe"] = row["OVERSUBSCRIBE"]

    def _cells(self, line: str) -> list[str]:
        cells, count = self._split(line), len(self._names)
        if len(cells) == count:
            return cells
        if len(cells) > count and self._names[-1] in ("REASON", "GRES", "AVAIL_FEATURES"):
            return [*cells[: count - 1], (self._separator or " ").join(cells[count - 1 :])]
        if len(cells) == count - 1 and self._names[-1] == "NODELIST":  # a partition with no nodes
            return [*cells, ""]
        if self._separator or len(line) <= self._edges[-1]:
            raise ValueError(f"{len(cells)} cells for {count} columns")
        # Under --Format, a cell that fills its column runs into the next.
        return [line[left:right].strip() for left, right in pairwise([*self._edges, len(line)])]

    def _split(self, line: str) -> list[str]:
        if not self._separator:
            return line.split()
        if not re.search(r'["[(]', line):
            return [text.strip() for text in line.split(self._separator)]
        mark = re.escape(self._separator)
        cell = rf'(?:^|{mark})((?:"[^"]*"|\[[^][]*+]|\([^()]*+\)|[^{mark}])*)'
        return [text.strip().strip('"').strip() for text in re.findall(cell, line)]


def _column(heading: str) -> str:
    heading = heading.upper()
    is_cut = len(heading) >= SHORTEST_HEADING and heading not in COLUMNS
    return next((name for name in COLUMNS if is_cut and name.startswith(heading)), heading)


def _is_remark(line: str) -> bool:
    """The date above `sinfo -l` or `scontrol show config`, or a prompt in a pasted session."""
    date = r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}|Configuration data as of "
    return bool(re.match(rf"{date}|CLUSTER: |[^\s@]++@.*[$%>]( |$)", line))


def _cpus(row: dict[str, str]) -> str | None:
    if "CPUS" in row:
        return row["CPUS"]
    if re.fullmatch(r"\d+:\d+:\d+", text := row.get("S:C:T", "")):
        return str(math.prod(map(int, text.split(":"))))
    if text:
        return text
    total = row.get("CPUS(A/I/O/T)", "").rpartition("/")[2]
    nodes = host_count(row.get("NODELIST", row.get("HOSTNAMES", ""))) or row.get("NODES", "1")
    return str(int(total) // max(int(nodes), 1)) if total.isdecimal() else total or None
