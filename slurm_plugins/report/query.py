"""Which jobs a report is to cover."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from slurm_plugins.errors import SfitError

# The year 3000. A later time is a mistake, and may not fit a date.
LAST_SECOND = 32_503_680_000
UNITS_S = {"hours": 3600, "days": 86_400, "weeks": 7 * 86_400}
# As sacct's `now-7days`, or just `7d`.
AGO = re.compile(r"(?:now-)?([0-9]{1,5}) ?([a-z]+)")

# As reportseff's `d=2,h=12`.
SUM_OF_SPANS = re.compile(r"[a-z]+=[0-9]{1,5}(?:,[a-z]+=[0-9]{1,5})*")
# So many fit in one question to the service.
MOST_IDS = 1500

JobId = Annotated[str, Field(pattern=r"^[0-9]{1,10}([_+][0-9]{1,10})?$")]
Second = Annotated[int, Field(ge=0, le=LAST_SECOND, strict=True)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class Question(BaseModel, extra="forbid", frozen=True):
    """Selects the runs that ended at or after `since`, and before `until`. None matches any."""

    since: Second
    until: Second
    user: Name | None = None
    account: Name | None = None
    partition: Name | None = None

    @classmethod
    def checked(cls, fields: object) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            what = f"--{mistake['loc'][0]}" if mistake["loc"] else "the request for a report"
            raise SfitError(f"{what}: {mistake['msg'].lower()}") from None


class JobsQuestion(Question, frozen=True):
    """Selects a page of runs for `sfit report --jobs`. An empty list matches any."""

    job_ids: tuple[JobId, ...] = Field(default=(), max_length=MOST_IDS)
    names: tuple[tuple[str, str], ...] = Field(default=(), max_length=MOST_IDS)
    """Pairs of a user and a job name."""
    after: int = Field(default=0, ge=0, lt=2**62)
    """The row id at which the page before this one ended."""


def period(since: str, until: str, now: datetime) -> tuple[int, int]:
    """From the start of what `since` names to the end of what `until` names, as Unix seconds."""
    first, last = span("--since", since, now)[0], span("--until", until, now)[1]
    if first >= last:
        raise SfitError(f"--since {since} is not before --until {until}; give an earlier --since")
    return first, last


def span(option: str, text: str, now: datetime) -> tuple[int, int]:
    """The start and the end of the time that an option names, as Unix seconds."""
    with suppress(ValueError, OverflowError):
        first, last = (round(moment.timestamp()) for moment in _moments(text.strip().lower(), now))
        return min(max(first, 0), LAST_SECOND), min(max(last, 0), LAST_SECOND)
    raise SfitError(
        f"{option} {text}: not a time such as 2026-03, 2026-03-31, 2026-03-31T14:00 or 7d"
    )


def _seconds(span: str) -> int:
    """In `d=2,m=30`, unlike in `3m`, the m cannot be taken for months."""
    word, _, count = span.partition("=")
    units = UNITS_S | {"minutes": 60}
    (unit_s,) = (seconds for unit, seconds in units.items() if unit.startswith(word))
    return int(count) * unit_s


def _moments(text: str, now: datetime) -> tuple[datetime, datetime]:
    """A month or a day has a start and an end. Any other time is a single moment."""
    if text == "now":
        return now, now + timedelta(seconds=1)
    if ago := AGO.fullmatch(text):
        for unit, seconds in UNITS_S.items():
            if unit.startswith(ago[2]):
                moment = now - timedelta(seconds=int(ago[1]) * seconds)
                return moment, moment
    if SUM_OF_SPANS.fullmatch(text):
        moment = now - timedelta(seconds=sum(map(_seconds, text.split(","))))
        return moment, moment
    if text in ("today", "yesterday"):
        day = datetime.combine(now, time()) - timedelta(days=text == "yesterday")
        return day, day + timedelta(days=1)
    if re.fullmatch(r"\d{4}-\d\d?", text):
        month = datetime.strptime(text, "%Y-%m")
        return month, (month + timedelta(days=31)).replace(day=1)
    if re.fullmatch(r"\d{4}-\d\d?-\d\d?", text):
        day = datetime.strptime(text, "%Y-%m-%d")
        return day, day + timedelta(days=1)
    if not re.match(r"\d{4}-\d\d-\d\d[t ]", text):
        raise ValueError(text)
    moment = datetime.fromisoformat(text.upper())
    return moment, moment
