"""A staged job on the node that runs its script. start.py says which process does what."""
