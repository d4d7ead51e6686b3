"""Which nodes could not rescue a job, going by what their agents last said."""

from collections.abc import Mapping

from slurm_plugins.controller.node_reports import Heard
from slurm_plugins.slurm.site import Site

NEVER_HEARD = "no agent has reported from it; start sfit-node agent there, or set trust_nodes"


def unguarded(site: Site, heard: Mapping[str, Heard], trust_nodes: bool) -> dict[str, str]:
    """An agent's last word stands while it is silent: the plugin works without it."""
    silent = Heard("" if trust_nodes else NEVER_HEARD, 0)
    troubles = {
        name: heard.get(name, silent).trouble for name, node in site.nodes.items() if node.is_in_use
    }
    return {name: trouble for name, trouble in troubles.items() if trouble}
