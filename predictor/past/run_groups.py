"""The recent runs of every group of similar jobs, in bounded memory."""

from operator import attrgetter

from predictor.past.run import Run
from predictor.past.similarity import Keys
from predictor.recent import Recent

# Enough to see a spread, few enough that a script that has changed is soon judged afresh.
RECENT_RUNS = 16
RECENT_BOUNDS = 2
# A rare high peak is remembered for between one and two periods of this many runs.
PERIOD_RUNS = 128
# A job starts up to three groups of its own. With their runs, these take about 250 MB.
MAX_GROUPS = 500_000
# A family's first and fourth runs show how new families turn out, however large it then grows.
EARLY_COUNTS = (0, 3)

_SITE_EARLY_KEY = -1
_END, _PEAK = attrgetter("end"), attrgetter("peak_mb")


class RunGroup:
    """The recent and the highest runs of jobs that match at one level."""

    __slots__ = ("bounds", "count", "highest", "recent")

    def __init__(self) -> None:
        self.count = 0
        """Complete runs, ever."""
        self.bounds: tuple[Run, ...] = ()
        """Runs that were cut short after they had used enough to matter, newest first."""
        self.highest: tuple[Run, ...] = ()
        """The highest complete run of this period, then of the one before."""
        self.recent: list[Run] = []  # changed in place: start-up adds to groups a million times
        """Complete runs, newest first."""

    def add(self, run: Run) -> None:
        recent = self.recent
        if not run.complete:
            if not recent or run.peak_mb > min(map(_PEAK, recent)):
                bounds = sorted((run, *self.bounds), key=_END, reverse=True)
                self.bounds = tuple(bounds[:RECENT_BOUNDS])
            return
        if recent and recent[0].includes_cache and not run.includes_cache:
            self._forget_inflated(run)
        is_newest = not recent or run.end >= recent[0].end
        recent.insert(0, run)
        if not is_newest:  # an import of old jobs
            recent.sort(key=_END, reverse=True)
        del recent[RECENT_RUNS:]
        if self.count % PERIOD_RUNS == 0:
            self.highest = (run, *self.highest[:1])
            if self.bounds:
                self.bounds = tuple(bound for bound in self.bounds if bound.end >= recent[-1].end)
        elif run.peak_mb >= self.highest[0].peak_mb:
            self.highest = (run, *self.highest[1:])
        self.count += 1

    def _forget_inflated(self, run: Run) -> None:
        """A site that starts to measure better need not wait for its old peaks to age."""
        self.recent[:], self.bounds, highest = (
            tuple(old for old in runs if not old.includes_cache)
            for runs in (self.recent, self.bounds, self.highest)
        )
        self.highest = highest or (max((run, *self.recent), key=_PEAK),)


_EMPTY = RunGroup()


class RunGroups:
    """Groups by key. Past `MAX_GROUPS`, the one that has been idle longest is forgotten."""

    def __init__(self) -> None:
        self._groups = Recent[int, RunGroup](MAX_GROUPS)

    def __getitem__(self, key: int) -> RunGroup:
        return self._groups.get(key, _EMPTY)

    def of(self, keys: Keys) -> list[RunGroup]:
        """A job's group at each level."""
        return [self._groups.get(key, _EMPTY) for key in keys]

    def clear(self) -> None:
        """Frees the groups one by one. Freeing all at once would stall the other threads."""
        while self._groups:
            self._groups.popitem()

    def early_runs(self, keys: Keys) -> tuple[RunGroup, RunGroup]:
        """Early runs of this user's latest families, and of the site's."""
        return self[_user_early_key(keys)], self[_SITE_EARLY_KEY]

    def add(self, keys: Keys, run: Run) -> None:
        is_early = run.complete and self[keys.family].count in EARLY_COUNTS
        groups = self._groups
        for key in (*keys, _user_early_key(keys), _SITE_EARLY_KEY) if is_early else keys:
            if group := groups.get(key):
                groups.move_to_end(key)
            else:
                groups.put(key, group := RunGroup())
            group.add(run)


def _user_early_key(keys: Keys) -> int:
    return _SITE_EARLY_KEY - 1 - keys.user  # no level's key is negative
