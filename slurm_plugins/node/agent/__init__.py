"""`sfit-node agent`, the daemon that runs as root on each compute node."""
