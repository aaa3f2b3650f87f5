"""The uncertainty of fitted weights, from their Fisher information."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.matrices import generalised_inverse
from gmexp._base.types import Floats, Offsets
from gmexp.potentials.design import NamedWeights


def plain_information(
    named: NamedWeights, places: Offsets, matrix: Floats, sampled: bool
) -> dict[str, Any]:
    """The information of the weights at `places`, by block, as a model keeps and saves it."""
    blocks = []
    for name, (span, _) in named.slots.items():
        if len(own := places[slice(*places.searchsorted([span.start, span.stop]))]):
            blocks.append([name, own - span.start])
    return {"blocks": blocks, "matrix": matrix, "sampled": sampled}


class Covariance(NamedTuple):
    """Of the weights at `places`. The columns of `flat` are directions that no data would fix."""

    places: Offsets
    matrix: Floats
    flat: Floats

    @classmethod
    def of(cls, information: Mapping[str, Any], named: NamedWeights) -> "Covariance":
        """From `plain_information`."""
        places = [named.slots[name].span.start + own for name, own in information["blocks"]]
        return cls(np.concatenate(places), *generalised_inverse(information["matrix"]))

    def errors_of(
        self, function: Callable[[Floats], Floats], weights: Floats, used: np.ndarray | None = None
    ) -> Floats:
        """The standard errors of a function of all the weights, which reads only those `used`."""
        own = np.arange(len(self.places)) if used is None else np.flatnonzero(used[self.places])
        value = function(weights)
        slopes = np.zeros((value.size, len(own)))
        for column, k in enumerate(own):
            step = np.zeros(len(weights))
            step[self.places[k]] = size = 1e-4 * self.matrix[k, k] ** 0.5 or 1e-4
            change = function(weights + step) - function(weights - step)
            slopes[:, column] = change.ravel() / (2 * size)
        variances = np.vecdot(slopes @ self.matrix[np.ix_(own, own)], slopes)
        flat = self.flat[own]
        is_free = (abs(slopes @ flat) > 1e-4 * abs(slopes) @ abs(flat) + 1e-7).any(axis=1)
        return np.where(is_free, np.nan, variances.clip(0) ** 0.5).reshape(value.shape)


def regression_errors(
    rows: Floats, means: Floats, products: Floats, parameters: Floats, held: np.ndarray
) -> Floats:
    """The standard errors of the (cells, inputs + 2) intercepts, slopes and variances.

    Each cell has the weight of its rows, their means of the inputs and then the node, and their
    sums of products about those.
    """
    errors = np.where(held, 0, np.nan)
    for cell in np.flatnonzero(rows > 0):
        n, variance, free = rows[cell], parameters[cell, -1], np.flatnonzero(~held[cell, 1:-1])
        mean, inputs = means[cell, free], products[cell][np.ix_(free, free)]
        inverse, flat = generalised_inverse(inputs + held[cell, 0] * n * np.outer(mean, mean))
        is_free = abs(flat).max(axis=1, initial=0) > 1e-6 * abs(flat).max(initial=0)
        errors[cell, 1 + free] = np.where(is_free, np.nan, (variance * inverse.diagonal()) ** 0.5)
        if not held[cell, 0] and not mean[is_free].any():
            errors[cell, 0] = (variance * (1 / n + mean @ inverse @ mean)) ** 0.5
        if not held[cell, -1]:
            errors[cell, -1] = variance * (2 / n) ** 0.5
    return errors
