"""The covariance of a discrete model's fitted weights."""

import numpy as np

from gmexp._base.errors import TooLargeError, UnsupportedError, warn
from gmexp._base.matrices import generalised_inverse
from gmexp._base.types import Floats
from gmexp.learning.settings import MOST_INFORMED
from gmexp.potentials.design import Design
from gmexp.potentials.table_form import TableForm

from .fit import second_moments
from .learner import Learner
from .losses import NegativeLogLikelihood


def check_has_covariance(design: Design) -> None:
    """Raise an error unless the weights are features', and few enough for a dense covariance."""
    if design.free.any():
        raise UnsupportedError("weight_covariance is for features; free tables have none")
    if design.n_weights > 50 * MOST_INFORMED:
        raise TooLargeError(f"weight_covariance takes {50 * MOST_INFORMED} weights at most")


def inverse_information(
    form: TableForm, mu: Floats, rows: float, information: Floats | None
) -> Floats:
    """The inverse of the observed `information`, or else of that expected of `rows` rows.

    `mu` is the model's expected statistics. A fixed weight has variance 0.
    """
    design = form.design
    curvature = second_moments(form, mu)
    if information is None:
        learner = Learner(design, NegativeLogLikelihood(form, mu), rows)
        information = learner.information(design.weights, curvature)
    inverse, flat = generalised_inverse(information, 1e-9, curvature * rows)
    if flat.shape[1] > np.count_nonzero(design.held):
        warn("not every weight is identifiable, so this is a pseudo-inverse", UserWarning)
    return inverse
