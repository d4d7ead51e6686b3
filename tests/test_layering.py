"""Which parts may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"predictor", "staging", "slurm_plugins"}


def importers(folder, *banned):
    """Each file in the folder that imports one of these or anything inside one, and what."""
    found, files = [], list((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (f"{start}{alias.name}." for alias in node.names)
                prefixes = tuple(f"{name}." for name in banned)
                found += [(path.name, name) for name in names if name.startswith(prefixes)]
    return found


@pytest.mark.parametrize("package", ["predictor", "staging"])
def test_imports_no_other_package(package):
    assert not importers(package, *PACKAGES - {package})


ACTING = [f"slurm_plugins.{name}" for name in ("cli", "controller", "node", "setup", "upkeep")]
SLURM_CALLS = [
    f"slurm_plugins.slurm.{name}"
    for name in (
        "commands", "holders", "job_state", "local", "submit", "site.read_site", "queue.jobs",
        "accounting.attempts_of", "accounting.ended_attempts",
    )
]  # fmt: skip


def test_the_policy_neither_stores_nor_acts():
    stores = ("sqlite3", "predictor.store", "slurm_plugins.store", "slurm_plugins.report")
    outside = ("socket", "subprocess", "slurm_plugins.api", *SLURM_CALLS)
    assert not importers("slurm_plugins/policy", *ACTING, *stores, *outside)


def test_reports_use_nothing_that_acts():
    assert not importers("slurm_plugins/report", *ACTING)


def test_the_simulation_uses_only_the_arithmetic_of_a_node():
    arithmetic = ("slurm_plugins.node.growth.demand.", "slurm_plugins.node.growth.shares.")
    used = importers("slurm_plugins/simulation", *ACTING, *SLURM_CALLS, "slurm_plugins.report")
    assert all(name.startswith(arithmetic) for _, name in used)


def test_the_stores_do_not_act():
    calls = ("socket", "subprocess", "slurm_plugins.slurm.queue", *SLURM_CALLS)
    assert not importers("slurm_plugins/store", *ACTING, "slurm_plugins.report", *calls)


@pytest.mark.parametrize("folder", ["cli", "controller", "node", "setup", "upkeep"])
def test_what_acts_holds_no_sql(folder):
    assert not importers(f"slurm_plugins/{folder}", "sqlite3", "predictor.store.sqlite.Database")


def test_the_service_loads_no_library_for_reports_or_training():
    code = "import sys, slurm_plugins.controller.service; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "lightgbm", "pandas", "scipy", "sklearn", "torch"} & set(loaded)


def test_the_command_starts_without_the_ml_stack():
    code = "from slurm_plugins.cli.main import *; import sys; main(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "slurm_plugins.cli.main" in loaded
    assert not {"lightgbm", "pandas", "scipy", "sklearn", "torch"} & set(loaded)


def test_what_runs_on_nodes_needs_the_standard_library_only():
    node = ROOT / "slurm_plugins/node"
    modules = (path.relative_to(ROOT).with_suffix("").parts for path in node.rglob("[a-z]*.py"))
    imports = "; ".join(f"import {'.'.join(parts)}" for parts in modules)
    code = f"import sys; sys.path.append({str(ROOT)!r}); {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-IS", "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages == {"__main__", "slurm_plugins", "staging"}
