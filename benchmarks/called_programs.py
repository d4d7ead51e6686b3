"""Four projects for called_code.py. Each takes its sizes from a file that its script calls."""

import json
import math
import random
import sys
from collections.abc import Callable
from typing import NamedTuple

# Long enough for the agent to see the peak.
HOLD_S = 1.5

TABLE = f'''"""Sums up a table of measurements by group."""
import argparse
import time

import numpy as np
import pandas as pd
import yaml

parser = argparse.ArgumentParser()
parser.add_argument("--config")
config = yaml.safe_load(open(parser.parse_args().config))
rows, chance = int(float(config["rows"])), np.random.default_rng(config["seed"])
columns = {{f"c{{n}}": chance.random(rows, config["dtype"]) for n in range(config["columns"])}}
table = pd.DataFrame(columns)
table["group"] = chance.integers(0, config["groups"], rows)
print(table.groupby("group").mean().describe())
time.sleep({HOLD_S})
'''
SORT = f"""#!/bin/bash
source "$(dirname "$0")/settings.sh"
seq -f "%0${{WIDTH}}.0f" "$LINES" | LC_ALL=C sort -r -S 2G --parallel=1 | (sleep {HOLD_S}; cksum)
"""
CLUSTER = f'''"""Fits one model to random samples."""
import json
import time

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

config = json.load(open("fit/config.json"))
chance = np.random.default_rng(config["random_state"])
samples = chance.random((config["samples"], config["features"]))
scaled = StandardScaler().fit_transform(samples) if config["scaling"] == "standard" else samples
models = {{"kmeans": KMeans(config["k"], init="random", max_iter=2), "pca": PCA(config["k"])}}
print(models[config["model"]].fit(scaled))
time.sleep({HOLD_S})
'''
TRAIN = f'''"""Trains a small network for one step."""
import time

import torch

import settings

torch.manual_seed(settings.SEED)
layers = [torch.nn.Linear(8, settings.WIDTH)]
for _ in range(settings.DEPTH):
    layers += [torch.nn.LayerNorm(settings.WIDTH), torch.nn.Tanh()]
network = torch.nn.Sequential(*layers)
loss = network(torch.randn(settings.BATCH, 8)).mean()
time.sleep({HOLD_S})
loss.backward()
for weights in network.parameters():
    weights.data -= settings.RATE * weights.grad
'''


def size(chance: random.Random, least: float, most: float) -> int:
    """Even on a log scale, and rounded to two digits as people round."""
    return int(float(f"{math.exp(chance.uniform(math.log(least), math.log(most))):.1e}"))


def table_config(chance: random.Random, seed: int) -> str:
    rows = size(chance, 50_000, 2_500_000)
    spelled = chance.choice([f"{rows}", f"{rows:_}", f"{rows:.1e}"])
    return (
        f"# run {seed}\nrows: {spelled}\ncolumns: {chance.choice([8, 12, 16])}\n"
        f"groups: {chance.choice([10, 100, 1000])}\n"
        f"dtype: {chance.choice(['float32', 'float64'])}\nseed: {seed}\n"
    )


def sort_config(chance: random.Random, seed: int) -> str:
    return (
        f"# run {seed}\nLINES={size(chance, 50_000, 2_500_000)}\nWIDTH={chance.choice([60, 120])}\n"
    )


def fit_config(chance: random.Random, seed: int) -> str:
    config = {
        "model": chance.choice(["kmeans", "pca"]),
        "samples": size(chance, 10_000, 500_000),
        "features": chance.choice([30, 50]),
        "scaling": chance.choice(["standard", "none"]),
        "k": chance.choice([2, 4, 8]),
        "random_state": seed,
    }
    return json.dumps(config, indent=1)


def train_config(chance: random.Random, seed: int) -> str:
    return (
        f"# run {seed}\nBATCH = {size(chance, 1000, 30_000)}\nWIDTH = {chance.choice([256, 512])}\n"
        f"DEPTH = {chance.choice([3, 4])}\nRATE = {chance.choice([0.1, 0.01])}\nSEED = {seed}\n"
    )


class Project(NamedTuple):
    """A batch script's command, its program, and the file that sets its sizes."""

    command: str
    files: dict[str, str]
    config_file: str
    config: Callable[[random.Random, int], str]


PYTHON = sys.executable
PROJECTS = {
    "pandas": Project(
        f"{PYTHON} table.py --config table.yaml", {"table.py": TABLE}, "table.yaml", table_config
    ),
    "sort": Project("bash bin/sort.sh", {"bin/sort.sh": SORT}, "bin/settings.sh", sort_config),
    "scikit-learn": Project(
        f"{PYTHON} -m fit", {"fit/__main__.py": CLUSTER}, "fit/config.json", fit_config
    ),
    "pytorch": Project(f"{PYTHON} train.py", {"train.py": TRAIN}, "settings.py", train_config),
}
