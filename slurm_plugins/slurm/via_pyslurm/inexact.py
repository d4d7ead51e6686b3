"""How pyslurm's side passes a question on."""


class Inexact(Exception):
    """pyslurm does not show all that the command would. Nothing is wrong with it."""
