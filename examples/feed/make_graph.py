"""Writes a made-up graph: nodes mostly link within their class, and their features are noisy.

A node's own features give its class under half the time, so a model that does well has used edges.
"""

import sys

import numpy as np

NODES, CLASSES, FEATURES, LINKS = 6000, 4, 16, 10

random = np.random.default_rng(0)
y = np.arange(NODES) % CLASSES
x = random.normal(size=(NODES, FEATURES)) + 0.6 * np.eye(CLASSES, FEATURES)[y]
targets = np.repeat(np.arange(NODES), LINKS)
anyone = random.integers(NODES, size=len(targets))
classmate = anyone - anyone % CLASSES + y[targets]
sources = np.where(random.random(len(targets)) < 0.9, classmate, anyone)
train, test = np.split(random.permutation(NODES), [NODES * 2 // 3])
edge_index = np.stack([sources, targets])
np.savez(sys.argv[1], x=x.astype(np.float32), y=y, edge_index=edge_index, train=train, test=test)
