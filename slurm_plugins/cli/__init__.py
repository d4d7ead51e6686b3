"""The `sfit` command. Start at main.py; each command has a file of its own."""
