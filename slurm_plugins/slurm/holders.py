"""How a node books more memory for its cut jobs: by a gate, and by holders.

A gate is a reservation of the whole node. While it stands no job starts there, so the node's
unbooked memory is safe to use. A holder is a suspended job of root's, which keeps memory booked and
costs no core, so that the gate can open again. docs/growth.md has the reasons.
"""

# Also the holders' job name, and the start of each gate's name.
PARTITION = "slurmfit"
