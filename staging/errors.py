"""The error that reaches a person as one line."""


class StagingError(Exception):
    """A mistake or an obstacle, in one line that names the cause and a way out."""


def cause(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
