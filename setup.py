"""All else is in setup.cfg, which cannot name code to compile."""

from setuptools import Extension, setup

# Loaded by ctypes, so it needs no Python headers. Without a compiler, staging does without it.
setup(ext_modules=[Extension("staging._bulk", ["staging/bulk.c"], optional=True)])
