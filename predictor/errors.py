"""The one error that this package raises on purpose."""


class PredictorError(Exception):
    """Bad input or unusable state, in one line that names the cause and a way out."""
