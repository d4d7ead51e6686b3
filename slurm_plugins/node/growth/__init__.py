"""Lets a node's cut jobs grow in place. docs/design/growth.md explains the design."""
