"""Matching Dirichlet priors to the tables of a discrete DAG, by variable and by state."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from scipy.special import gammaln

from gmexp._base.errors import ModelError, listing, warn
from gmexp._base.types import Floats, Label
from gmexp.data.states.tables import arranged

from ._dirichlet import Dirichlet
from ._prior import BY_POSITION


def pseudocounts(prior: Dirichlet, states: Mapping[Label, Sequence[Label]], name: Label) -> Floats:
    """Return the prior's table for these variables, the parents first, and their states."""
    shape, scope = tuple(map(len, states.values())), list(states)
    if not np.ndim(prior.alpha):
        return np.full(shape, prior.ess / prod(shape) if prior.ess else prior.alpha)
    if prior._axes:
        names = [level for names, _ in prior._axes for level in names]
        # A prior with fewer axes is repeated along the other parents.
        by_name = set(names) <= set(scope) and scope[-1] in names
        own = [v for v in scope if v in names] if by_name else scope[-len(names) :]
        for axes in (own, scope[-len(prior._axes) :]):  # a tuple may be one state
            table = arranged(
                prior.alpha, prior._axes, [states[v] for v in axes], axes, prior._unseen
            )
            if table is not None:
                if foreign := [v for v in names[:-1] if v is not None and v not in scope]:
                    warn(
                        f"the prior of {name!r} has the parents {listing(foreign)}, which that "
                        "node lacks, so they stand for its own in order",
                        UserWarning,
                    )
                sizes = [len(states[v]) if v in axes else 1 for v in scope]
                return np.broadcast_to(table.reshape(sizes), shape)
    try:
        table = prior._beside(np.zeros(shape))[0]
    except ModelError as error:
        advice = "; declare their `states`, and give it a cell for each" if prior._axes else ""
        raise ModelError(
            f"the prior of {name!r} does not suit the states of {listing(scope)}: {error}{advice}"
        ) from None
    if prior._axes:
        warn(BY_POSITION.format(f"the prior of {name!r}", "the model"), UserWarning)
    return table


def posterior(
    prior: Dirichlet, table: Floats, states: Mapping[Label, Sequence[Label]]
) -> Dirichlet:
    """Return the Dirichlet of these pseudo-counts, labelled with its variables and states."""
    unseen = prior._unseen if np.ndim(prior.alpha) or prior.ess else prior.alpha
    axes = tuple(((variable,), tuple(labels)) for variable, labels in states.items())
    return Dirichlet(table, _axes=axes, _unseen=unseen)


def log_evidence(before: Floats, after: Floats, rows: np.ndarray) -> float:
    """The log marginal likelihood, from flat pseudo-counts whose rows start at `rows`."""
    totals = gammaln(np.add.reduceat(after, rows)) - gammaln(np.add.reduceat(before, rows))
    return float(np.sum(gammaln(after) - gammaln(before)) - totals.sum())


def states_in(priors: Any) -> dict[Label, Sequence[Label]]:
    """Return the states that a dict of Dirichlets knows, by variable; of anything else, none."""
    given = priors.values() if isinstance(priors, Mapping) else ()
    axes = (axis for prior in given if isinstance(prior, Dirichlet) for axis in prior._axes)
    return {names[0]: labels for names, labels in axes if len(names) == 1}
