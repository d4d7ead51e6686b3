"""Directories in, local copies out. Knows nothing of Slurm or prediction.

Its interface is `sfit stage`; it offers no Python objects. It uses the standard library only.
"""

__all__: list[str] = []
