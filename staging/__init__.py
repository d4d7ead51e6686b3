"""Directories in, local copies out. Knows nothing of Slurm or prediction."""

__all__: list[str] = []
