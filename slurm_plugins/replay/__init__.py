"""What slurmfit would have saved on a past workload, as figures, a table and a page."""

from slurm_plugins.replay.page import page
from slurm_plugins.replay.report import Report, budget_curve, report_on
from slurm_plugins.replay.summary import as_json, as_text
from slurm_plugins.replay.workload import Workload

__all__ = ["Report", "Workload", "as_json", "as_text", "budget_curve", "page", "report_on"]
