"""A file that a wheel leaves out is missed only by those who have no checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("predictor", "slurm_plugins", "staging")
BUILD = "from setuptools.build_meta import build_wheel; build_wheel('dist')"


def test_a_wheel_holds_every_file_of_the_packages(tmp_path):
    pytest.importorskip("setuptools", "70.1")
    left_out = shutil.ignore_patterns("__pycache__", "*.so", ".*")
    for name in (*PACKAGES, "etc"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=left_out)
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path for name in PACKAGES for path in (tmp_path / name).rglob("*") if path.is_file()}
    files |= {tmp_path / "slurm_plugins/etc" / path.name for path in (tmp_path / "etc").iterdir()}
    subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        missing = {str(path.relative_to(tmp_path)) for path in files} - {*wheel.namelist()}
    assert missing <= {"staging/bulk.c"}  # it is there compiled
