"""The errors that reach a person as one line."""


class SfitError(Exception):
    """A mistake or an obstacle, in one line that names the cause and a way out."""


class SlurmError(SfitError):
    """One of Slurm's commands failed, or did not answer in time."""
