"""The two usual ways to guess a job's peak, which the predictor's point estimate must beat."""

from collections.abc import Hashable, Sequence

import lightgbm
import numpy as np

from benchmarks.traces import scorer
from predictor import Job
from predictor.model.scale import Floats


def family(job: Job) -> Hashable:
    key: Hashable = scorer("referee").family({"user": job.user, "name": job.name})
    return key


class LastRun:
    """The last peak of the same script; or else of the family, the user or the site."""

    def __init__(self) -> None:
        self._peaks: dict[Hashable, float] = {}

    def learn(self, job: Job) -> None:
        self._peaks.update(dict.fromkeys(self._keys(job), job.peak_mem_mb or 0))

    def has_seen(self, job: Job) -> bool:
        return self._keys(job)[0] in self._peaks

    def guess(self, job: Job) -> float:
        peaks = (self._peaks[key] for key in self._keys(job) if key in self._peaks)
        return next(peaks, job.req_mem_mb or 0)

    @staticmethod
    def _keys(job: Job) -> list[Hashable]:
        return [(job.user, "script", job.script or job.name), family(job), job.user, ()]


def boosting(past: Sequence[Job], jobs: Sequence[Job]) -> list[float]:
    """LightGBM on all that a job says of itself but its script, fitted for absolute error."""
    codes: dict[Hashable, int] = {}

    def features(job: Job) -> list[float | None]:
        labels = (job.user, job.account, job.partition, family(job))
        numbers = (job.cpus, job.nodes, job.gpus, job.req_mem_mb, job.time_limit_s)
        return [*(codes.setdefault(label, len(codes)) for label in labels), *numbers]

    table = np.array([features(job) for job in past], float)
    peaks = np.log2([job.peak_mem_mb or 1 for job in past])
    parameters = {"objective": "l1", "min_data_in_leaf": 3, "min_data_per_group": 3}
    parameters |= {"cat_smooth": 1, "num_threads": 1, "verbosity": -1}
    booster = lightgbm.train(
        parameters, lightgbm.Dataset(table, peaks, categorical_feature=[0, 1, 2, 3])
    )
    guesses: list[float] = np.exp2(
        booster.predict(np.array([features(job) for job in jobs], float))
    ).tolist()
    return guesses


ERROR_HEADER = """\
| Trace | slurmfit | Last run | Boosting | Change | First seen | slurmfit | Best baseline | Change |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def error_row(name: str, jobs: Floats) -> tuple[str, tuple[float, float]]:
    """A row of mean absolute errors, and the two changes in it against the better baseline.

    The columns of `jobs` are the peak, the three guesses, and whether the script had run before.
    """
    errors, first_seen = np.abs(jobs[:, 1:4] - jobs[:, :1]), jobs[:, 4] == 0
    every, new = errors.mean(0), errors[first_seen].mean(0)
    changes = every[0] / every[1:].min() - 1, new[0] / new[1:].min() - 1
    cells = [name, *(f"{error:,.0f}" for error in every), f"{changes[0]:+.0%}"]
    cells += [f"{first_seen.mean():.0%}", f"{new[0]:,.0f}", f"{new[1:].min():,.0f}"]
    return f"| {' | '.join(cells)} | {changes[1]:+.0%} |", changes
