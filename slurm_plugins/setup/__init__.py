"""Puts slurmfit on a host of a cluster, checks it there, and takes it off again.

A compute node has none of our dependencies, so what it needs of this imports none.
"""
