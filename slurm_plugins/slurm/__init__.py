"""The only code that runs Slurm's commands or parses their output."""
