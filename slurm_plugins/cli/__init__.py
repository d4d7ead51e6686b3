"""The `sfit` command: one file a subcommand."""
