"""Several normal outputs, any of which may be missing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gmexp._base.checks import check_positive
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.types import Floats

from ._base import FREE, Likelihood


class FixedNormals(Likelihood):
    """The likelihood of a GP with several outputs: independent normal noise on each.

    `variance` is (p,), and the natural parameters are the p means. y is (n, p), and a NaN in it is
    a missing output. It is for `fit_factor` and `Process`, which sum those out.
    """

    variance: Any

    def __post_init__(self) -> None:
        check_positive(self, "variance", True)
        self.variance = np.array(self.variance, float, ndmin=1)

    @property
    def bounds(self) -> Sequence[tuple[float, float]]:
        return [FREE] * len(self.variance)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variance.shape

    def validate(self, y: Any, name: str = "y") -> Floats:
        y = np.asarray(y, float)
        return y.reshape(super().validate(np.where(np.isnan(y), 0, y), name).shape)

    def statistics(self, y: Floats) -> Floats:
        return np.nan_to_num(y) / self.variance

    def log_base(self, y: Floats) -> Floats:
        return np.nansum(y**2 / self.variance + np.log(self.variance) + LOG_TWO_PI, axis=1) / -2

    def log_partition(self, theta: Floats) -> tuple[Floats, Floats]:
        return theta**2 @ (0.5 / self.variance), theta / self.variance

    def log_prob(self, theta: Floats, y: Any) -> Floats:
        return self.log_base(self.validate(y) - theta)

    def check_log_prob(self, y: Floats) -> None:
        """It differs from the base's only by summing out what is missing."""

    def sample(self, theta: Floats, rng: np.random.Generator) -> Any:
        return rng.normal(theta, np.sqrt(self.variance))
