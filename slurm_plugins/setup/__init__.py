"""Installs slurmfit on a host of a cluster, checks it there, and uninstalls it.

A compute node has none of our dependencies, so the parts that run there import none.
"""
