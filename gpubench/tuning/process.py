"""A Gaussian process with a squared-exponential kernel, which learns how much each group of coordinates matters."""

import numpy as np

_PRIOR_WIDTH = 2.5  # of each log weight
_NOISE = 0.003  # of the variance
_RATE = 0.15


def _covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.asarray(np.exp(-np.maximum(squares, 0)))


def _inverse(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.inv(covariance + _NOISE * np.eye(len(covariance)))


class GaussianProcess:
    def __init__(self, groups: np.ndarray, prior_weights: np.ndarray) -> None:
        self._groups, self._prior = groups, np.log(prior_weights)
        self._log_weights = self._prior.copy()
        self._momentum, self._energy = np.zeros_like(self._prior), np.ones_like(self._prior)

    def _scaled(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points * np.exp(self._log_weights / 2)[self._groups])

    def learn(self, points: np.ndarray, values: np.ndarray, steps: int) -> None:
        """Adam steps up the weights' posterior."""
        for _ in range(steps):
            scaled = self._scaled(points)
            covariance = _covariance(scaled, scaled)
            inverse = _inverse(covariance)
            alpha = inverse @ (values - inverse.sum(0) @ values / inverse.sum())
            variance = max(alpha @ values / len(values), 1e-9)
            pull = (np.outer(alpha, alpha) / variance - inverse) * covariance
            by_coordinate = ((pull @ scaled) * scaled).sum(0) - pull.sum(1) @ scaled**2
            slope = np.bincount(self._groups, by_coordinate) - (self._log_weights - self._prior) / _PRIOR_WIDTH**2
            self._momentum += 0.3 * (slope - self._momentum)
            self._energy += 0.1 * (slope**2 - self._energy)
            self._log_weights += _RATE * self._momentum / np.sqrt(self._energy + 1e-3)

    def predict(self, points: np.ndarray, values: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation at each query, for each row of `values`."""
        scaled = self._scaled(points)
        inverse, covariance = _inverse(_covariance(scaled, scaled)), _covariance(scaled, self._scaled(queries))
        levels = (values @ inverse.sum(0) / inverse.sum())[:, None]
        alphas = (values - levels) @ inverse
        variances = np.maximum((alphas * (values - levels)).mean(1, keepdims=True), 1e-9)
        unexplained = np.maximum(1 - ((inverse @ covariance) * covariance).sum(0), 1e-9)
        return levels + alphas @ covariance, np.sqrt(variances * unexplained)
