"""The second back end: pyslurm, where it is installed, in a process of its own.

It gives the rows that squeue or sacct would have printed, so one reader serves both back ends.
When it cannot give exactly those it gives None, and the caller runs the command. It changes no job.
"""

from slurm_plugins.slurm.via_pyslurm.parent import BackEnd

ask = BackEnd().ask

__all__ = ["ask"]
