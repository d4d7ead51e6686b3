"""The feed's error."""

from importlib.util import find_spec

from staging.errors import StagingError


class FeedError(StagingError):
    """A user's mistake or a failure in packing, serving or loading, in one line."""


def require_extra() -> None:
    if missing := [name for name in ("numba", "cryptography") if not find_spec(name)]:
        raise FeedError(
            f"the feed needs {' and '.join(missing)}; "
            "run `pip install '.[feed]'` in slurmfit's source folder"
        )
