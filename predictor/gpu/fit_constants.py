"""Fits the Gaussian process's constants with scikit-learn, by marginal likelihood.

The constants are a weight for each term, and three variances. Only training imports this module.
"""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Hyperparameter, Kernel

from predictor.gpu.gaussian_process import Array, covariances

# Where the search starts, and the range that it keeps to.
FIRST_WEIGHT, FIRST_VARIANCES, BOUNDS = 0.2, (1, 0.1, 0.02), (1e-4, 1e2)
# Runs that agree exactly would take the noise to zero. This is 3% of a peak.
LEAST_NOISE = 0.04**2


def most_likely_scales(table: Array, log_peaks: Array) -> Array:
    """The logs of the constants. `table` has a row for each example and a column for each term."""
    start = np.array([FIRST_WEIGHT] * table.shape[1] + list(FIRST_VARIANCES))
    regressor = Regressor(TermKernel(start), alpha=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # at a bound
        regressor.fit(table - table.mean(0), log_peaks - log_peaks.mean())
    return np.array(regressor.kernel_.theta)


class TermKernel(Kernel):  # type: ignore[misc]
    """The covariance of the examples, as a scikit-learn kernel. It is used only for fitting."""

    def __init__(self, scales: Array) -> None:
        self.scales = scales

    @property
    def hyperparameter_scales(self) -> Hyperparameter:
        bounds = [BOUNDS] * (len(self.scales) - 1) + [(LEAST_NOISE, BOUNDS[1])]
        return Hyperparameter("scales", "numeric", bounds, len(bounds))

    def __call__(self, table: Array) -> Array:
        return np.asarray(sum(covariances(table * self.scales[:-3], self.theta[-3:])))

    def diag(self, table: Array) -> Array:
        return self(table).diagonal()

    def is_stationary(self) -> bool:
        return False


class Regressor(GaussianProcessRegressor):  # type: ignore[misc]
    """scikit-learn's regressor, with a gradient that needs only a few square matrices.

    Its own gradient is an array of examples by examples by terms: 4.8 GB at our bounds. Taking the
    weights from BayesianRidge or ARDRegression avoids that too, but on one fold of benchmarks.vram
    it raised the error by 15 to 45%.
    """

    def log_marginal_likelihood(self, theta: Array, **_: bool) -> tuple[float, Array]:
        """Its value, less a constant, and its gradient.

        It includes a standard normal prior on each log weight's distance from their mean, since
        there are almost as many weights as examples.
        """
        peaks, log_weights = self.y_train_, theta[:-3]
        points = self.X_train_ * np.exp(log_weights)
        smooth, linear, noise = parts = covariances(points, theta[-3:])
        covariance = smooth + linear + noise
        inverse = np.linalg.inv(covariance)
        coefficients, distances = inverse @ peaks, log_weights - log_weights.mean()
        value = -(peaks @ coefficients + distances @ distances) / 2
        value -= np.log(np.linalg.cholesky(covariance).diagonal()).sum()
        by_covariance = (np.outer(coefficients, coefficients) - inverse) / 2
        by_smooth = by_covariance * smooth
        by_points = (by_smooth + np.exp(theta[-2]) * by_covariance) @ points
        by_weight = 2 * ((by_points * points).sum(0) - by_smooth.sum(1) @ points**2)
        by_variance = [np.vdot(by_covariance, part) for part in parts]
        return float(value), np.concatenate([by_weight - distances, by_variance])
