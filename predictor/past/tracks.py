"""The recent record of every group of like jobs, in bounded memory."""

from operator import attrgetter

from predictor.past.run import Run
from predictor.past.similarity import Keys
from predictor.recent import Recent

# Enough to see a spread, few enough that a script that has changed is soon judged afresh.
RECENT_RUNS = 16
RECENT_BOUNDS = 2
# A rare high peak is remembered for between one and two eras of this many runs.
ERA_RUNS = 128
# A job starts up to three tracks of its own. With their runs, these take about 250 MB.
MAX_TRACKS = 500_000
# A family's first and fourth runs show how new families turn out, however large it then grows.
DEBUT_COUNTS = (0, 3)

_SITE_DEBUTS = -1
_END, _PEAK = attrgetter("end"), attrgetter("peak_mb")


class Track:
    __slots__ = ("_recent", "bounds", "count", "summits")

    def __init__(self) -> None:
        self.count = 0
        """Complete runs, ever."""
        self.bounds: tuple[Run, ...] = ()
        """Runs that were cut short after they had used enough to matter, newest first."""
        self.summits: tuple[Run, ...] = ()
        """The highest complete run of this era, then of the one before."""
        self._recent: list[Run] = []  # changed in place: start-up adds to tracks a million times

    @property
    def recent(self) -> tuple[Run, ...]:
        """Complete runs, newest first."""
        return tuple(self._recent)

    def add(self, run: Run) -> None:
        recent = self._recent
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
        if self.count % ERA_RUNS == 0:
            self.summits = (run, *self.summits[:1])
            if self.bounds:
                self.bounds = tuple(bound for bound in self.bounds if bound.end >= recent[-1].end)
        elif run.peak_mb >= self.summits[0].peak_mb:
            self.summits = (run, *self.summits[1:])
        self.count += 1

    def _forget_inflated(self, run: Run) -> None:
        """A site that starts to measure better need not wait for its old peaks to age."""
        self._recent[:], self.bounds, summits = (
            tuple(old for old in runs if not old.includes_cache)
            for runs in (self.recent, self.bounds, self.summits)
        )
        self.summits = summits or (max((run, *self.recent), key=_PEAK),)


_EMPTY = Track()


class Tracks:
    """Tracks by key. Past `MAX_TRACKS`, the one that has been idle longest is forgotten."""

    def __init__(self) -> None:
        self._tracks = Recent[int, Track](MAX_TRACKS)

    def __getitem__(self, key: int) -> Track:
        return self._tracks.get(key, _EMPTY)

    def dismantle(self) -> None:
        """One by one. Freeing them all in one go would stop every other thread meanwhile."""
        while self._tracks:
            self._tracks.popitem()

    def debuts(self, keys: Keys) -> tuple[Track, Track]:
        """Early runs of this user's latest families, and of the site's."""
        return self[_user_debuts(keys)], self[_SITE_DEBUTS]

    def add(self, keys: Keys, run: Run) -> None:
        is_debut = run.complete and self[keys.family].count in DEBUT_COUNTS
        tracks = self._tracks
        for key in (*keys, _user_debuts(keys), _SITE_DEBUTS) if is_debut else keys:
            if track := tracks.get(key):
                tracks.move_to_end(key)
            else:
                tracks.put(key, track := Track())
            track.add(run)


def _user_debuts(keys: Keys) -> int:
    return _SITE_DEBUTS - 1 - keys.user  # no level's key is negative
