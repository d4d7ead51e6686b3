"""The service's status, for Prometheus. No user or job is named."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily as CounterFamily
from prometheus_client.core import GaugeMetricFamily as GaugeFamily
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from slurm_plugins.api import Message
from slurm_plugins.config import Mode
from slurm_plugins.controller.counters import DECISION_BOUNDS_S, Counters
from slurm_plugins.errors import SfitError


def serve(host: str, port: int, counters: Counters, status: Callable[[], Message]) -> None:
    registry = CollectorRegistry()
    registry.register(Metrics(counters, status))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise SfitError(f"cannot listen on {host}:{port}: {error.strerror}") from None


class Metrics(Collector):
    """Turns the service's status into metrics at each scrape."""

    def __init__(self, counters: Counters, status: Callable[[], Message]) -> None:
        self._counters = counters
        self._status = status

    def collect(self) -> Iterator[Metric]:
        counters, status = self._counters, self._status()
        modes = {mode.value: mode == status["mode"] for mode in Mode}
        yield _by(GaugeFamily, "mode", "1 for the site's mode.", "mode", modes)
        yield _by(CounterFamily, "decisions", "Submissions.", "action", counters.decisions)
        yield _by(CounterFamily, "rescues", "Attempts that we stopped.", "cause", counters.rescues)
        jobs = status["changed_jobs"]
        yield _by(GaugeFamily, "changed_jobs", "Jobs that we have cut or moved.", "stage", jobs)
        yield CounterFamily("slurmfit_learned_jobs", "Attempts learned.", counters.learned)
        freed = counters.freed_mb_seconds * 2**20
        yield CounterFamily("slurmfit_freed_byte_seconds", "Memory taken from requests.", freed)
        yield CounterFamily("slurmfit_grown_jobs", "Attempts that grew in place.", counters.grew)
        yield CounterFamily("slurmfit_waited_seconds", "Their waits for memory.", counters.waited_s)
        yield CounterFamily(
            "slurmfit_delayed_jobs", "Attempts that a wait delayed.", counters.delayed
        )
        for key, name, meaning in (
            ("budget", "budget_ratio", "The share of jobs that may be killed, or delayed."),
            ("rate", "budget_spent_ratio", "The share of the last day's jobs that was."),
            ("is_far_over", "budget_far_exceeded", "1 while that is far above the budget."),
        ):
            values = {kind: one[key] for kind, one in status["budgets"].items()}
            yield _by(GaugeFamily, name, meaning, "kind", values)
        growth = status["growth"]
        gauges = {
            "growing_jobs": ("Running cut jobs that can grow.", growth["jobs"]),
            "waiting_jobs": ("Running jobs that wait for memory.", growth["waiting"]),
            "holder_bytes": ("Memory that holders keep booked.", growth["held_mb"] * 2**20),
            "gated_nodes": ("Nodes that are reserved for growth.", len(growth["gated_nodes"])),
            "no_growth_nodes": ("Nodes where jobs cannot grow.", len(status["no_growth_nodes"])),
            "growth_troubles": ("Nodes whose growth has a fault.", len(status["growth_troubles"])),
            "stranded_cores": ("Cores that are idle for lack of memory.", status["stranded_cores"]),
            "stopped_scripts": ("Scripts that are no longer cut.", status["stopped_script_count"]),
            "paused": ("1 while all cutting is paused.", None in status["paused"]),
            "paused_users": ("Users whose cuts are paused.", sum(map(bool, status["paused"]))),
            "unguarded_nodes": ("Nodes with no working plugin.", len(status["unguarded_nodes"])),
            "silent_agents": ("Nodes whose agents have gone quiet.", len(status["silent_nodes"])),
            "troubles": ("Chores that failed at their latest try.", len(status["troubles"])),
            "model_version": ("The model in use, or 0.", status["model"]),
            "start_time_seconds": ("When the service started.", status["started"]),
        }
        yield from (GaugeFamily(f"slurmfit_{name}", *gauge) for name, gauge in gauges.items())
        bounds = [*map(str, DECISION_BOUNDS_S), "+Inf"]
        yield HistogramMetricFamily(
            "slurmfit_decision_seconds",
            "How long slurmctld waited for a decision.",
            list(zip(bounds, accumulate(counters.decision_times), strict=True)),
            counters.decision_seconds,
        )


def _by(
    family: type[CounterFamily | GaugeFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    metric = family(f"slurmfit_{name}", meaning, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric
