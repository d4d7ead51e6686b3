import lightgbm
import numpy as np
import pytest

from predictor.model.forest import Forest
from predictor.model.trees import PARAMETERS


@pytest.mark.parametrize("signal", [0, 1])
def test_it_agrees_with_lightgbm_also_on_missing_values(signal):
    random = np.random.default_rng(0)
    table = random.normal(size=(1500, 6)).round(1).astype(np.float32)
    table[:, :3][random.random((1500, 3)) < 0.2] = np.nan
    table[1000:, 3:][random.random((500, 3)) < 0.2] = np.nan  # where training saw none
    target = signal * (np.nan_to_num(table, nan=2) ** 2).sum(1)
    booster = lightgbm.train(PARAMETERS, lightgbm.Dataset(table[:1000], target[:1000]), 60)
    forest = Forest(booster.model_to_string())
    assert forest.predict(table) == pytest.approx(booster.predict(table))
