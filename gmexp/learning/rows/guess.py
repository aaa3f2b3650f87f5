"""Complete rows from which EM can start: missing values are guessed, so hidden nodes differ."""

import numpy as np

from gmexp._base.types import Floats
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.sequences import shift
from gmexp.inference.rows.checks import needed_nodes
from gmexp.learning.restarts import clusters
from gmexp.potentials.form import Form


def guessed(form: Form, sample: MixedRows, rng: np.random.Generator) -> MixedRows:
    """A copy in which each missing value is taken from another row.

    A node that no row observes follows its children: a label is a cluster of them, and a number
    is a random blend. Children come first, so that this reaches up through hidden layers.
    """
    rows = sample.copy()
    hidden, children = needed_nodes(form, rows) & (rows.codes < 0), dict[int, list[int]]()
    for local in (local for local in form.locals if local.variable not in form.lags):
        for parent in local.summed:
            children.setdefault(form.lags.get(parent, (parent,))[0], []).append(local.variable)
    order = [*(local.variable for local in reversed(form.locals)), *form.field_variables]
    for variable in sorted(order, key=form.lags.__contains__):
        source = form.lags.get(variable, (variable,))[0]
        gaps, seen = np.flatnonzero(hidden[variable]), np.flatnonzero(rows.codes[source] >= 0)
        is_real = variable in form.gaussian
        values, known = (
            rows.columns[form.names[v]] if is_real else rows.codes[v] for v in (variable, source)
        )
        if len(seen):
            values[gaps] = known[gaps if source != variable else rng.choice(seen, len(gaps))]
        elif len(gaps):
            own = [child for child in children.get(variable, []) if child != variable]
            features = _features(form, rows, own, rng)[gaps]
            if is_real:
                values[gaps] = _in_units(form, rows, variable, own, _blend(features, rng))
            else:
                values[gaps] = clusters(features, form.sizes[variable], rng)
        if is_real:
            rows.codes[variable, gaps] = 0
    if rows.time is not None:
        shift(rows, form.newer)
    return rows


def start_as_usual(parameters: Floats, values: Floats) -> None:
    """Give a lag its node's mean and variance over all the steps, and no slopes."""
    if len(values := values[~np.isnan(values)]):
        parameters[:] = 0
        parameters[:, 0], parameters[:, -1] = values.mean(), values.var() or 1


def _in_units(
    form: Form, rows: MixedRows, variable: int, children: list[int], blend: Floats
) -> Floats:
    """Where a child's slope on the node is fixed, the node takes that child's units."""
    for local in form.locals:
        if not (local.regression and local.variable in children):
            continue
        seen, inputs = rows.codes[local.variable] >= 0, local.regression.inputs
        held = form.regressions.cells(form.regressions.held, local.blocks[0])[0, 1:-1]
        slopes = form.regressions.cells(form.regressions.weights, local.blocks[0])[0, 1:-1]
        own = [form.lags.get(k := form.positions.get(u, -1), (k,))[0] == variable for u in inputs]
        if seen.any() and (slope := np.sum(slopes[held & own])):
            values = rows.columns[form.names[local.variable]]
            centred = np.nan_to_num(values - values[seen].mean())
            sign = np.sign(centred @ blend) or 1 if len(blend) == len(centred) else 1
            return (values[seen].mean() + sign * values[seen].std() * blend) / slope
    return blend


def _features(
    form: Form, rows: MixedRows, variables: list[int], rng: np.random.Generator
) -> Floats:
    """Standardised numbers and indicators of states, and a little noise to part equal rows."""
    parts = [rng.normal(0, 0.05, (len(rows), 1))]
    for variable in variables:
        seen = rows.codes[variable] >= 0
        if variable not in form.likelihoods:
            parts.append(rows.codes[variable, :, None] == np.arange(form.sizes[variable]))
        elif seen.any():
            values = rows.columns[form.names[variable]].reshape(len(rows), -1)
            spread = values[seen].std(axis=0)
            parts.append(
                np.nan_to_num((values - values[seen].mean(axis=0)) / np.where(spread, spread, 1))
            )
    return np.hstack(parts)


def _blend(features: Floats, rng: np.random.Generator) -> Floats:
    centred = features - features.mean(axis=0)
    blend = centred @ (centred.T @ (centred @ rng.normal(size=features.shape[1])))
    return blend / (blend.std() or 1) + rng.normal(0, 0.5, len(blend))
