"""Rows of sacct's default output, where a value too long for its column ends in "+"."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from slurm_plugins.slurm.accounting.saved.columns import JOB_ID, SHAPES, column_name, column_names
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.text import Line, Unreadable

RULER = re.compile(r" *-+( -+)+ *")
# These columns are of use even if cut short. The start of a number or a list would mislead.
_OF_USE_CUT_SHORT = ("JobID", "State", "User", "Account", "Partition", "JobName", "WorkDir")
# How a byte that is not UTF-8 reaches us, as when sacct cuts a name short inside a character.
_ESCAPED_BYTE = re.compile(rb"\\x[89a-f][0-9a-f]")

# sacct's widths where --format gives none, the same from 22.05 to 26.05. The rest have 10.
_USUAL_WIDTH = 10
_OTHER_WIDTHS = {
    6: "GID QOSRAW UID",
    7: "AssocID",
    8: "ExitCode FailedNode MaxPages NNodes NTasks ReqCPUS ReqNodes ReservationId Restarts",
    9: "Group Layout User",
    12: "JobID JobIDRaw MaxDiskRead MaxDiskWrite MaxPagesNode McsLabel",
    13: "PlannedCPURAW ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin",
    14: "AveDiskRead AveDiskWrite Comment ConsumedEnergy Extra MaxPagesTask MaxVMSizeNode "
    "MaxVMSizeTask TRESUsageInAve TRESUsageInMax TRESUsageInMin TRESUsageInTot",
    15: "AdminComment DerivedExitCode MaxDiskReadNode MaxDiskReadTask NodeList SystemComment "
    "TRESUsageOutAve TRESUsageOutMax TRESUsageOutMin TRESUsageOutTot",
    16: "MaxDiskWriteNode MaxDiskWriteTask",
    17: "ConsumedEnergyRaw",
    19: "Constraints Container Eligible End Flags Start Submit",
    20: "ReqReservation Reservation StdErr StdIn StdOut SubmitLine WorkDir",
    22: "Reason",
}
_WIDTHS = {
    column_name(name): width for width, names in _OTHER_WIDTHS.items() for name in names.split()
}


class FixedWidth:
    """A table whose columns have fixed widths, as the dashes under its header show."""

    delimiter = ""

    def __init__(self, names: list[str], ruler: str, header: str = "") -> None:
        self.names = names
        self.columns = len(names)
        self._spans = _spans(ruler)
        self._heading = (header.rstrip(), ruler.rstrip())
        self._width = self._spans[-1][1] + 1

    @classmethod
    def headed_by(cls, header: str, ruler: str) -> Self:
        return cls(column_names([header[start:end] for start, end in _spans(ruler)]), ruler, header)

    @classmethod
    def formatted_as(cls, columns: Sequence[str]) -> Self:
        """From sacct's --format list, such as JobID and JobName%30."""
        stated = (re.search(r"%-?([1-9]\d{0,3})$", column) for column in columns)
        widths = (
            int(width[1]) if width else _WIDTHS.get(column_name(column), _USUAL_WIDTH)
            for column, width in zip(columns, stated, strict=True)
        )
        return cls(column_names(list(columns)), " ".join("-" * width for width in widths))

    @property
    def row_start(self) -> re.Pattern[str]:
        """Finds rows without reading them. Its group is the dot in a step's id."""
        start, _ = self._spans[self.names.index("JobID")]
        return re.compile(rf"\n.{{{start}}} *+\d[\d_+]*+(\.?)")

    def is_row(self, text: str) -> bool:
        """Whether it lines up to the last column, and has a job id."""
        raw = _as_printed(text)
        return len(raw) >= self._width - 1 and self._starts_row(raw)

    def rows(self, lines: Iterable[Line], remarks: Remarks) -> Iterator[Located]:
        job_id = ""
        for number, text in self._whole_lines(lines):
            if not text.strip() or text.startswith("#") or text.rstrip() in self._heading:
                continue
            if RULER.fullmatch(text):
                raise Unreadable.at_new_columns(number - 1)
            try:
                row = self._row(text, remarks)
                row["JobID"] = _whole_id(row, job_id)
            except ValueError as error:
                yield number, BadRow(str(error), text)
            else:
                job_id = row["JobID"].partition(".")[0]
                yield number, row

    def _whole_lines(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Newlines in a name leave short lines that together have the width of one."""
        short: list[Line] = []
        width = 0
        for line in lines:
            raw = _as_printed(line[1])
            if not width or width + len(raw) > self._width or self._starts_row(raw):
                yield from short
                short, width = [], 0
            short.append(line)
            if width + len(raw) == self._width:
                yield short[0][0], "\n".join(text for _, text in short)
                short, width = [], 0
            elif width or raw:
                width += len(raw) + 1
        yield from short

    def _starts_row(self, raw: bytes) -> bool:
        start, end = self._spans[self.names.index("JobID")]
        job_id = raw[start:end].decode(errors="ignore").strip().rstrip("+.")
        return JOB_ID.fullmatch(job_id) is not None and self._lines_up(raw)

    def _lines_up(self, raw: bytes) -> bool:
        gaps = (raw[end : end + 1] for _, end in self._spans)
        return not (b"".join(gaps) + raw[self._width :]).strip()

    def _row(self, text: str, remarks: Remarks) -> dict[str, str]:
        raw = _as_printed(text)
        if not self._lines_up(raw):
            raise ValueError("its cells do not line up with the columns")
        row = {}
        for name, (start, end) in zip(self.names, self._spans, strict=True):
            if name in SHAPES:
                row[name] = cell = raw[start:end].decode(errors="ignore").strip()
                is_full = raw[start : start + 1].strip() and raw[end - 1 : end] == b"+"
                if is_full and name == "MaxRSS":
                    raise ValueError(f"the peak {cell!r} is cut short; save the jobs with sacct -P")
                if is_full and name not in ("JobID", "State"):
                    remarks.note(f"{name} is cut short in places; sacct -P prints it whole")
                    row[name] = cell if name in _OF_USE_CUT_SHORT else ""
        if row.get("State") == "":  # sacct always prints one
            raise ValueError("it ends before its State")
        return row


def _spans(ruler: str) -> list[tuple[int, int]]:
    return [dashes.span() for dashes in re.finditer("-+", ruler)]


def _as_printed(text: str) -> bytes:
    """The line as bytes, since sacct pads its columns by bytes and not by characters."""
    return _ESCAPED_BYTE.sub(b"?", text.encode())


def _whole_id(row: dict[str, str], last_job_id: str) -> str:
    """A step's id is longer than its job's, so it is often cut short where the job's was not."""
    written = row["JobID"]
    if not written.endswith("+"):
        if not JOB_ID.fullmatch(written):
            raise ValueError(f"{written!r} is not a job id")
        return written
    if "_[" in written:
        return written
    job_id, dot, step = written[:-1].partition(".")
    name = row.get("JobName", "")
    if not dot and not (last_job_id.startswith(job_id) and (row.get("MaxRSS") or name == "batch")):
        raise ValueError(f"the job id {written!r} is cut short; save the jobs with sacct -P")
    known = (kind for kind in ("batch", "extern") if kind == name or kind[0] == step[:1])
    return f"{job_id if dot else last_job_id}.{next(known, f'{step or 0}+')}"
