"""A model of a cluster's nodes and queue, on which `sfit replay` runs past jobs again."""
