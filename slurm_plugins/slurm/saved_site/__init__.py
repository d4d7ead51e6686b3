"""A cluster as saved text describes it: output of sinfo or `scontrol show`, or slurm.conf."""

from slurm_plugins.slurm.saved_site.files import read_saved_site, site_by_sinfo
from slurm_plugins.slurm.saved_site.records import MOST_NODES, SINFO_COMMAND

__all__ = ["MOST_NODES", "SINFO_COMMAND", "read_saved_site", "site_by_sinfo"]
