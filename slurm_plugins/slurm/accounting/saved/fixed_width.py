"""Rows of sacct's default output, where a value too long for its column ends in "+"."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from slurm_plugins.slurm.accounting.saved.columns import JOB_ID, SHAPES, column_names
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks

RULER = re.compile(r" *-+( -+)+ *")
# The start of these still says something. The start of a number or a list would mislead.
_OF_USE_CUT_SHORT = ("JobID", "State", "User", "Account", "Partition", "JobName", "WorkDir")


class FixedWidth:
    def __init__(self, header: str, ruler: str) -> None:
        self._spans = [dashes.span() for dashes in re.finditer("-+", ruler)]
        self._heading = (header.rstrip(), ruler.rstrip())
        self.names = column_names([header[start:end] for start, end in self._spans])

    def rows(self, lines: Iterable[tuple[int, str]], remarks: Remarks) -> Iterator[Located]:
        job_id = ""
        for number, text in self._whole_lines(lines):
            if not text.strip() or text.startswith("#") or text.rstrip() in self._heading:
                continue
            try:
                row = self._row(text, remarks)
                row["JobID"] = _whole_id(row, job_id)
            except ValueError as error:
                yield number, BadRow(str(error), text)
            else:
                job_id = row["JobID"].partition(".")[0]
                yield number, row

    def _whole_lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """A newline in a name leaves two lines that together have the width of one."""
        width = self._spans[-1][1] + 1
        was_joined = False
        for (number, text), (_, below) in pairwise(chain(lines, [(0, "")])):
            if was_joined:
                was_joined = False
                continue
            was_joined = bool(text and below) and len(f"{text}\n{below}".encode()) == width
            yield number, f"{text}\n{below}" if was_joined else text

    def _row(self, text: str, remarks: Remarks) -> dict[str, str]:
        raw = text.encode()  # sacct pads by bytes
        if any(raw[end : end + 1].strip() for _, end in self._spans):
            raise ValueError("its cells do not line up with the header")
        row = {}
        for name, (start, end) in zip(self.names, self._spans, strict=True):
            if name in SHAPES:
                row[name] = cell = raw[start:end].decode(errors="ignore").strip()
                if cell.endswith("+") and name not in ("JobID", "State"):
                    remarks.note(f"{name} is cut short in places; sacct -P prints it whole")
                    row[name] = cell if name in _OF_USE_CUT_SHORT else ""
        return row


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
