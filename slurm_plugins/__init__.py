"""All that knows Slurm. Its interface is the `sfit` command; it offers no Python objects."""

__version__ = "0.2.0"
__all__: list[str] = []
