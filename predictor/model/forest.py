"""Evaluates LightGBM's trees, in a handful of array operations.

This runs under slurmctld's locks, so it does not use `lightgbm.Booster`. That was measured at 37
microseconds a row against 18 here, and importing it adds 1.4 s to the service's start.

Each test that a row fails rules out the leaves to its left. The first leaf that no test rules out
is the one that the row reaches.
"""

import re
from collections.abc import Callable

import numpy as np

from predictor.model.scale import Floats

LEAVES = 15
_ALL = 2**LEAVES - 1
_FIRST_LEAF = np.array([max((bits & -bits).bit_length() - 1, 0) for bits in range(_ALL + 1)])
# In a test's `decision_type`.
_MISSING_GOES_LEFT, _KNOWS_MISSING = 2, 8


class Forest:
    """LightGBM's trees, as NumPy arrays."""

    def __init__(self, text: str) -> None:
        """From LightGBM's text, for numerical features."""
        self.text = text
        trees = text.partition("end of trees")[0].split("\nTree=")[1:]
        shape = (LEAVES - 1, len(trees))
        self._features, self._thresholds = np.zeros(shape, np.intp), np.full(shape, np.inf)
        self._missing_goes_right = np.zeros(shape, bool)
        self._to_the_left = np.zeros(shape, np.uint16)
        self._values = np.zeros((len(trees), LEAVES))
        self._trees = np.arange(len(trees))
        for number, tree in enumerate(trees):
            self._read(number, dict(re.findall(r"(?m)^(\w+)=(.*)$", tree)))

    def predict(self, rows: Floats) -> Floats:
        tested = rows.take(self._features, axis=1)
        goes_right = (tested > self._thresholds) | (np.isnan(tested) & self._missing_goes_right)
        left = _ALL ^ np.bitwise_or.reduce(self._to_the_left * goes_right, axis=1)
        sums: Floats = self._values[self._trees, _FIRST_LEAF[left]].sum(1)
        return sums

    def _read(self, tree: int, fields: dict[str, str]) -> None:
        def column(name: str, kind: Callable[[str], float] = int) -> list[float]:
            return [kind(cell) for cell in fields[name].split()]

        children = list(zip(column("left_child"), column("right_child"), strict=True))
        values, order = column("leaf_value", float), list[int]()

        def leaves_below(node: int) -> int:
            """Numbers them from the left, and returns them as bits."""
            if node < 0:
                order.append(~node)
                return 1 << len(order) - 1
            left, right = (leaves_below(int(child)) for child in children[node])
            self._to_the_left[node, tree] = left
            return left | right

        leaves_below(0 if children else -1)
        self._values[tree, : len(order)] = [values[leaf] for leaf in order]
        tests = column("split_feature"), column("threshold", float), column("decision_type")
        for node, (feature, threshold, kind) in enumerate(zip(*tests, strict=True)):
            self._features[node, tree], self._thresholds[node, tree] = feature, threshold
            goes_left = (
                int(kind) & _MISSING_GOES_LEFT if int(kind) & _KNOWS_MISSING else threshold >= 0
            )
            self._missing_goes_right[node, tree] = not goes_left
