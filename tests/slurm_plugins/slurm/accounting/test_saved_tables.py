import bz2
import csv
import gzip
import io
import lzma
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.accounting.saved import families
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND

HEADER = "JobID|JobName|State|Start|AllocTRES|NTasks|MaxRSS|WorkDir|SubmitLine"
ROWS = """\
10|align|COMPLETED|2025-03-14T09:00:00|cpu=2,mem=4G,node=1|||/home/ann|sbatch a.sh in
10.batch|batch|COMPLETED|2025-03-14T09:00:00|cpu=2,mem=4G,node=1|1|1048576K||
11_3|sort|CANCELLED by 7|2025-03-14T15:30:05|cpu=1,mem=1G,node=1|||/home/bob|sbatch b.sh
11_3.batch|batch|CANCELLED|2025-03-14T15:30:05|cpu=1,mem=1G,node=1|1|10M||
11_3.0|sort|CANCELLED|2025-03-14T15:30:05|cpu=1,mem=1G,node=1|1|0.50G||srun sort
"""
DUMP = f"{HEADER}\n{ROWS}"
COLUMNS = HEADER.replace("|", ",")
FACTS = [
    ("10", "align", "COMPLETED", 4096, 1024, "in"),
    ("11_3", "sort", "CANCELLED", 1024, 522, ""),
]


def facts(jobs):
    return sorted(
        (j.job_id, j.name, j.state, j.req_mem_mb, j.peak_mem_mb, j.arguments) for j in jobs
    )


def as_csv(**dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(line.split("|") for line in DUMP.splitlines())
    return out.getvalue()


def fixed_width(widths, dump=DUMP):
    header, *rows = (line.split("|") for line in dump.splitlines())
    rows = [header, ["-" * width for width in widths], *rows]
    return "".join(
        "".join(
            f"{cell if len(cell) <= width else cell[: width - 1] + '+':>{width}} "
            for cell, width in zip(row, widths, strict=True)
        )
        + "\n"
        for row in rows
    )


FORMS = {
    "-P": DUMP,
    "-p": DUMP.replace("\n", "|\n"),
    "long delimiter": DUMP.replace("|", "|#"),
    "unit separator": DUMP.replace("|", "\x1f"),
    "tabs": DUMP.replace("|", "\t"),
    "bare commas": DUMP.replace("|", ","),
    "letters": DUMP.replace("|", "XX"),
    "a word in brackets": DUMP.replace("|", "<SEP>"),
    "padded": DUMP.replace("|", " | "),
    "csv": as_csv(),
    "all quoted": as_csv(delimiter=";", quoting=csv.QUOTE_ALL),
    "decimal comma": DUMP.replace("|", ";").replace("0.50G", "0,50G"),
    "fixed width": fixed_width([12, 10, 14, 19, 20, 8, 10, 10, 20]),
    "gzip": gzip.compress(DUMP.encode()),
    "bzip2": bz2.compress(DUMP.encode()),
    "xz": lzma.compress(DUMP.encode()),
    "Windows": DUMP.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": DUMP.encode("utf-16"),
    "lower case": DUMP.lower(),
    "title": f"[ann@login ~]$ sacct -P -o {COLUMNS}\nMarch\n\n{DUMP}\n||||||||\n# end\n",
    "a title that lists columns": f"Columns: JobID, State, MaxRSS\n{DUMP}",
    "joined": DUMP + DUMP,
    "header sorted in among the rows": DUMP.replace(f"{HEADER}\n", "").replace(
        "11_3|", f"{HEADER}\n11_3|"
    ),
    "no last newline": DUMP.rstrip(),
    "padded by a spreadsheet": as_csv(delimiter=";", lineterminator=";;\n"),
    "reversed": "\n".join([HEADER, *reversed(ROWS.splitlines())]),
    "step 0 as a number": DUMP.replace("11_3.0", "11_3"),
    "exponent": DUMP.replace("1048576K", "1.073741824E+09"),
    "--noconvert": DUMP.replace("1048576K", "1073741824").replace("mem=4G", "mem=4096M"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_jobs(read, form):
    jobs, remarks = read(FORMS[form])
    assert (facts(jobs), remarks.skipped) == (FACTS, 0)


@pytest.mark.parametrize(
    "rows",
    [ROWS, ROWS.replace("\n", "|\n"), *(ROWS.replace("|", it) for it in (";", "|#", "<SEP>"))],
)
def test_columns_stand_in_for_the_header(read, rows):
    assert facts(read(rows, COLUMNS.lower().replace("jobname", "jobname%30"))[0]) == FACTS


@pytest.mark.parametrize("name", ["a|b", "a\nb", "a|b\n\nc|", "<b>é\x1b", 'say "a|b"'])
@pytest.mark.parametrize("arguments", ["in", "x | y || z", "x\n# y\nz | w"])
def test_names_and_submit_lines_may_hold_delimiters_and_newlines(read, name, arguments):
    jobs, remarks = read(DUMP.replace("align", name).replace("a.sh in", f"a.sh {arguments}"))
    assert facts(jobs) == [("10", name, "COMPLETED", 4096, 1024, arguments), FACTS[1]]
    assert remarks.skipped == 0


def test_invalid_utf8_stays_visible(read):
    assert read(DUMP.encode().replace(b"align", b"al\xffign"))[0][0].name == "al\\xffign"


def test_a_row_with_two_readings_is_skipped(read):
    jobs, remarks = read("JobID|JobName|Comment|State\n1|a|b|c|FAILED\n2|a|b|FAILED\n")
    assert [job.job_id for job in jobs] == ["2"]
    assert [(line, "two ways" in why) for line, why in remarks.located] == [(2, True)]


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        ("12|x|COMP", "3 cells for 9 columns"),
        ("Total|x|||||||", "'Total' is not a job id"),
        ("12|x|DONE|Ystday 14:02|||||", "'DONE' is not a job state"),
        ("12.0|x|FAILED||||||", "no job row"),
    ],
)
def test_a_bad_row_is_skipped_counted_and_located(read, bad, why):
    jobs, remarks = read(DUMP.replace("11_3|", f"{bad}\n11_3|"))
    ((line, fault),) = remarks.located
    assert (facts(jobs), remarks.skipped, line) == (FACTS, 1, 4)
    assert why in fault


@pytest.mark.parametrize("damage", ["1,024M||srun sort", "0.5"])
def test_a_job_that_lost_a_step_has_no_peak(read, damage):
    jobs, remarks = read(DUMP.replace("0.50G||srun sort", damage))
    assert ([job.peak_mem_mb for job in jobs], remarks.skipped) == ([1024, None], 1)


def test_sorted_attempts_keep_their_own_steps(read):
    jobs, _ = read(
        "JobID|State|Start|MaxRSS\n1|REQUEUED|1700000000|\n1|COMPLETED|1700000900|\n"
        "1.batch|CANCELLED|1700000000|1M\n1.batch|COMPLETED|1700000900|2M\n"
    )
    assert [(job.state, job.peak_mem_mb) for job in jobs] == [("REQUEUED", 1), ("COMPLETED", 2)]


def test_fixed_width_drops_what_was_cut_short_and_says_so(read):
    jobs, remarks = read(fixed_width([7, 10, 10, 19, 12, 8, 10, 10, 20]))
    assert facts(jobs) == [(*fact[:3], None, *fact[4:]) for fact in FACTS]
    assert any("AllocTRES is cut short" in note for note in remarks.notes)


@pytest.mark.parametrize(
    "form",
    [
        "%s", "%F %T", "%Y/%m/%d %T", "%d.%m.%Y %T", "%d/%m/%Y %T", "%m/%d/%y %I:%M:%S %p",
        "%a %b %e %T %Y", "%d %B %Y, %T", "%d-%b-%Y %T", "%Y%m%d%H%M%S", "%F-%T", "%FT%T%z",
        "%F_%H-%M-%S", "%F %H.%M.%S", "%Y%m%d %T", "%Y-%j %T", "@%s", "%F %T %Z", "%d%b%Y %T",
    ],
)  # fmt: skip
def test_any_time_format_that_leaves_no_doubt(read, form):
    moment = datetime(2025, 3, 14, 15, 30, 5).astimezone()
    jobs, _ = read(f"JobID|Start\n1|{moment:{form}}\n")
    assert jobs[0].start == moment.timestamp()


def test_a_date_in_doubt_is_refused_until_its_order_is_stated(read, monkeypatch):
    dump = "JobID|Start\n1|03/04/2025 10:00:00\n"
    with pytest.raises(SfitError, match=r"line 2: .*day from the month.*SLURM_TIME_FORMAT"):
        read(dump)
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%d/%m/%Y %H:%M:%S")
    assert read(dump)[0][0].start == datetime(2025, 4, 3, 10).timestamp()


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", None, "it is empty"),
        (HEADER, None, "it has no jobs"),
        (ROWS, None, "line 1: no header row.*--columns"),
        (ROWS, "JobID,State,MaxRSS", "9 cells, but --columns names 3"),
        (ROWS, "State,MaxRSS", "--columns has no JobID"),
        ("User|State\nann|FAILED\n", None, "no JobID column.*sacct -"),
        ("JobID|State\n1|FAILED\n", None, "no MaxRSS column.*sacct -.*MaxRSS"),
        (f"{DUMP}JobID|State\n", None, "line 7: the columns change"),
        (gzip.compress(DUMP.encode())[:-20], None, "cut short"),
        (b"PK\x03\x04", None, "save it as CSV"),
        (DUMP.replace("|", "_"), None, "delimiter is unclear"),
        ("%YAML 1.1\n", None, "--json"),
        (FORMS["fixed width"] + fixed_width([9] * 9), None, "line 8: the columns change"),
        (b"\x7fELF\0\0", None, "not text"),
    ],
)
def test_an_unusable_file_is_refused_with_the_way_out(read, content, columns, message):
    with pytest.raises(SfitError, match=f"jobs.txt.*{message}"):
        read(content, columns, needs=["MaxRSS"])


def test_jobs_come_out_before_the_file_has_been_read(tmp_path):
    path = tmp_path / "jobs.txt"
    rows = (f"{n}|{'x' * 100}|FAILED\n" for n in range(4 * families.OPEN_ROWS))
    path.write_text("JobID|JobName|State\n" + "".join(rows))
    positions = []
    next(SavedFile(str(path)).attempts(progress=lambda done, _: positions.append(done)))
    assert 0 < positions[-1] < path.stat().st_size


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["-P", "csv", "fixed width", "bare commas"]), st.data())
@pytest.mark.slow
def test_damage_never_gives_more_than_an_error_line(read, form, data):
    dump = FORMS[form]
    at = data.draw(st.integers(0, len(dump)))
    junk = data.draw(st.text('|\n",.-+[]_=:9GT é²\0', max_size=6))
    try:
        jobs, remarks = read(dump[:at] + junk + dump[at + data.draw(st.integers(0, 9)) :])
    except SfitError as error:
        outcome = "jobs.txt" in str(error)
    else:
        outcome = len(jobs) >= 2 or remarks.skipped or remarks.notes
    assert outcome


def test_the_docs_give_the_command_that_errors_suggest():
    assert DUMP_COMMAND in (Path(__file__).parents[4] / "docs/guide/try-it.md").read_text()
