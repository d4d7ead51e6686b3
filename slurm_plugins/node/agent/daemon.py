"""`sfit-node agent`: lets cut jobs grow, measures all jobs, and saves what staged jobs leave."""

import logging

from slurm_plugins import api, logs, node_config
from slurm_plugins.chores import Chore
from slurm_plugins.node.agent.gpu_meter import GpuMeter
from slurm_plugins.node.agent.leftovers import Leftovers
from slurm_plugins.node.agent.meter import Meter
from slurm_plugins.node.agent.outbox import Outbox
from slurm_plugins.node.growth.loop import Growth
from slurm_plugins.node.spool import Spool
from slurm_plugins.node.watching.watcher import Watcher

log = logging.getLogger(__name__)

RAM_EVERY_S, VRAM_EVERY_S, CONFIG_EVERY_S = 0.25, 1, 2


def run() -> int:
    logs.to_stderr()
    Agent().run()
    return 0


class Agent:
    """Starts the agent's parts. Each has its own thread, as a file system or GPU may hang."""

    def __init__(self) -> None:
        self._config = node_config.load(None)
        self._spool = Spool(self._config.staging.spool_dir)

    def run(self) -> None:
        """Runs until the process is killed, which is safe at any moment."""
        spool = self._spool
        spool.take()
        growth = Growth(spool)
        outbox = Outbox(spool, lambda: api.Endpoint(**self._config.api), growth.status)
        (watcher := Watcher(spool.post)).start()
        meter, gpus = Meter(spool.steps, spool.post, outbox.report_thrashing, watcher), GpuMeter()
        outbox.start()
        Chore("memory is not measured", meter.look, RAM_EVERY_S).start()
        Chore(
            "GPU memory is not measured", lambda: gpus.look(meter.usages.values()), VRAM_EVERY_S
        ).start()
        Leftovers(spool, lambda: self._config.staging.tiers).start()
        Chore("the last good configuration stays in use", self._reconfigure, CONFIG_EVERY_S).start()
        log.info("watching %s", spool.folder)
        growth.run_forever()

    def _reconfigure(self) -> None:
        try:
            self._config = node_config.load(None)
        finally:
            self._spool.publish(self._config.staging)
