"""predictor and staging know nothing of Slurm or of each other."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"predictor", "staging", "slurm_plugins"}


@pytest.mark.parametrize("package", ["predictor", "staging"])
def test_imports_no_other_package(package):
    sources = "\n".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    imported = set(re.findall(r"(?m)^\s*(?:from|import) (\w+)", sources))
    assert imported & PACKAGES <= {package}


def test_the_command_starts_without_the_ml_stack():
    code = "from slurm_plugins.cli.main import *; import sys; main(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"lightgbm", "scipy", "torch"} & set(loaded)


def test_what_runs_on_nodes_needs_the_standard_library_only():
    node = ROOT / "slurm_plugins/node"
    modules = (path.relative_to(ROOT).with_suffix("").parts for path in node.rglob("[a-z]*.py"))
    imports = "; ".join(f"import {'.'.join(parts)}" for parts in modules)
    code = f"import sys; sys.path.append({str(ROOT)!r}); {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-IS", "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages == {"__main__", "slurm_plugins", "staging"}
