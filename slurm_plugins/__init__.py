"""All that knows Slurm. Its interface is the `sfit` command; it offers no Python objects."""

__all__: list[str] = []
