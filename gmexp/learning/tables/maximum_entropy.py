"""Fitting to moments alone."""

from collections.abc import Mapping

import numpy as np

from gmexp._base.checks import check_stopping
from gmexp._base.errors import DataError, UnsupportedError
from gmexp._base.segments import over_segments
from gmexp._base.types import Floats, Scope
from gmexp.inference.tables.engine import weighted_sum
from gmexp.optimize.report import FitReport
from gmexp.potentials.table_form import TableForm

from .counting import closed_form
from .fit import second_moments
from .learner import Learner
from .losses import NegativeLogLikelihood

SLACK = 1e-6  # by which a closed form may miss moments that were rounded


def maximum_entropy(
    form: TableForm, mu: Floats, tol: float, max_iter: int, options: dict[str, object]
) -> tuple[Floats, FitReport]:
    """The weights under which each feature has the mean that the tables `mu` give it."""
    check_stopping(tol, max_iter)
    design, loss = form.design, NegativeLogLikelihood(form, mu, options=options)
    if maximize := closed_form(form):
        theta = form.theta(weights := maximize(mu))
        log_partition, met = loss.engine.at(theta).moments()
        if abs(met - mu).max(initial=0) > max(tol, SLACK):
            what = "the variables they share" + ", or with a fixed table" * bool(design.held.any())
            raise DataError(_UNMET.format(f"their tables disagree about {what}"))
        return weights, FitReport.closed_form(log_partition - weighted_sum(mu, theta))

    # By duality `g(w) - w . moments` is at least an entropy, so at least the lowest fixed score.
    # Weights that take it lower prove that no distribution has the moments.
    fixed = design.forward(np.where(design.held, design.weights, 0))
    fixed = np.where(fixed > -np.inf, fixed, 0)
    lowest = over_segments(np.minimum, fixed, form.cliques.bounds, 0) @ form.cliques.uses
    floor = lowest - weighted_sum(mu, fixed) - SLACK

    def checked(tables: Floats) -> tuple[float, Floats]:
        value, gradient = loss(tables)
        if value < floor:
            raise DataError(
                _UNMET.format("no distribution has them all (if they are rounded, raise tol)")
            )
        return value, gradient

    start = np.where(np.isfinite(design.weights) | design.held, design.weights, 0)
    if not form.conditional:
        start[design.free & ~design.held & (design.adjoint(mu) == 0)] = -np.inf
    if loss(design.forward(start))[0] in (np.inf, -np.inf):
        raise DataError(_UNMET.format("they give probability to states that are impossible"))
    return Learner(design, checked, 1).fit(start, second_moments(form, mu), "lbfgs", tol, max_iter)


def tied_tables(form: TableForm, tables: Mapping[Scope, Floats]) -> Floats:
    """Each scope's probabilities, checked, and added up where scopes are tied."""
    tied = np.zeros(form.cliques.size)
    for clique, (scope, table) in enumerate(tables.items()):
        if not (table.min() >= -1e-12 and abs(table.sum() - 1) < SLACK):
            facts = f"they sum to {table.sum():.6g}, and the least is {table.min():.6g}"
            raise DataError(_UNMET.format(f"those of {scope!r} are not probabilities: {facts}"))
        form.cliques.table(tied, clique)[...] += np.maximum(table, 0) / table.sum()
    return tied


def tables_with_means(form: TableForm, means: Floats) -> Floats:
    """Stand-ins for tables, under which the features have these means; they may go below zero."""
    from scipy.sparse.linalg import lsqr

    if form.conditional:
        raise UnsupportedError("a DAG's moments are given its inputs, so give them as tables")
    design, sizes = form.design, np.diff(form.cliques.bounds)
    allowed, units = design.offset > -np.inf, design.largest_features()
    tables = allowed * (form.cliques.uses / sizes).repeat(sizes)
    features = design.matrix[allowed].T / units[:, None]
    missed = (means - design.adjoint(tables)) / units
    tables[allowed] += lsqr(features, missed, atol=0, btol=0, iter_lim=50 * len(means) + 50)[0]
    if not np.allclose(design.adjoint(tables) / units, means / units, SLACK, SLACK):
        raise DataError(_UNMET.format("some features determine others, and these disagree"))
    return tables


_UNMET = "these moments cannot be met: {}"
