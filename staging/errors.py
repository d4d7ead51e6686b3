"""The error that is shown to the user as one line."""


class StagingError(Exception):
    """A user's mistake or a failure. Its message names the cause and what to do."""


def cause(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
