"""Lets a node's cut jobs grow in place. docs/growth.md explains the design."""
