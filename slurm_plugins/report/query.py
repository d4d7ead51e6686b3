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


def _moments(text: str, now: datetime) -> tuple[datetime, datetime]:
    """A month or a day has a start and an end. Any other time is a single moment."""
    if text == "now":
        return now, now + timedelta(seconds=1)
    if ago := AGO.fullmatch(text):
        for unit, seconds in UNITS_S.items():
            if unit.startswith(ago[2]):
                moment = now - timedelta(seconds=int(ago[1]) * seconds)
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
