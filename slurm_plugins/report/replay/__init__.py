"""What slurmfit would have saved on a past workload, as figures, a table and a page."""

from slurm_plugins.report.replay.page import page
from slurm_plugins.report.replay.report import ReplayReport, budget_curve, report_on
from slurm_plugins.report.replay.summary import as_json, as_text
from slurm_plugins.report.replay.workload import Workload

__all__ = ["ReplayReport", "Workload", "as_json", "as_text", "budget_curve", "page", "report_on"]
