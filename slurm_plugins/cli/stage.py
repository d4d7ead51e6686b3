"""`sfit stage`. Compute nodes have the same command as `sfit-node stage`."""

from slurm_plugins.node.staged.stage_command import parser, run

__all__ = ["parser", "run"]
