"""A node's distribution given its parents, as a DataFrame in the user's labels.

It is read from the compiled model and not from the graph, so it serves any family.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from gmexp._base.errors import UnsupportedError
from gmexp._base.memory import check_table
from gmexp._base.types import Floats, Label
from gmexp.data.frames import name_index, product_index, state_index
from gmexp.likelihoods import FixedNormal, Normal
from gmexp.models.auxiliary import AuxiliaryModel
from gmexp.models.gaussian import GaussianModel
from gmexp.models.rowwise import RowModel
from gmexp.potentials.form import Fitted, Form, Local
from gmexp.potentials.row_blocks import LinearBlock

States = Mapping[Label, Sequence[Label]]


def cpd_of(model: Any, v: Label) -> pd.DataFrame:
    """See `JointModel.cpd`."""
    model._position(v)
    if not is_dag(model):
        raise UnsupportedError("cpd needs a DAG; for an undirected model, use summary or infer")
    if isinstance(model, GaussianModel):
        return _gaussian(model, v)
    if isinstance(model, RowModel):
        return by_rows(model, v, model._fitted)
    if isinstance(model, AuxiliaryModel):
        parents = model._parents_of(v)
        logs = model._full_table(v, parents)
    else:
        clique = next(c for c, scope in enumerate(model._scopes) if scope[-1] == v)
        parents, logs = model._scopes[clique][:-1], model._form.cliques.table(model._tables, clique)
    return labelled(np.exp(logs), _states(model, parents), _own_states(model, v))


def is_dag(model: Any) -> bool:
    """Whether each variable has a distribution of its own, given its parents."""
    if isinstance(model, GaussianModel):
        return model._dag is not None
    if isinstance(model, RowModel):
        return not model._compiled.field_variables
    return model._conditional


def labelled(values: Floats, rows: States, columns: pd.Index) -> pd.DataFrame:
    """An array as a frame with a row for each joint state of `rows`, in C order."""
    return pd.DataFrame(
        np.reshape(values, (-1, len(columns))), state_index(rows), columns, copy=True
    )


def _gaussian(model: Any, v: Label) -> pd.DataFrame:
    dag, (intercepts, variances, weights) = model._dag, model._regressions
    if not np.isnan(constant := model._form.constants[model._position(v)]):
        return _regression(np.array([constant, 0.0]), {}, [])
    node = list(dag.names).index(v)
    edges = np.flatnonzero(dag.children == node)
    values = np.array([intercepts[node], *weights[edges], variances[node]])
    return _regression(values, {}, [dag.names[u] for u in dag.parents[edges]])


def centred(model: Any, v: Label, cpd: pd.DataFrame) -> pd.DataFrame:
    """A softmax's scores less their mean over its states, which no data can tell; else `cpd`."""
    if cpd.columns.nlevels == 1 or cpd.columns.names[-1] != v or v not in model.states:
        return cpd
    scores = cpd.to_numpy().reshape(len(cpd), -1, len(model.states[v]))
    return cpd - scores.mean(axis=2).repeat(scores.shape[2], axis=1)


def by_rows(model: RowModel, v: Label, fitted: Fitted) -> pd.DataFrame:
    """The cpd of a `RowModel`'s node, at these weights."""
    form = model._compiled
    local = next((f for f in form.locals if form.names[f.variable] == v), None)
    if local is None:  # a real node that `do` has set
        return _regression(np.array([_scalar(form.schema.constants[v], v), 0.0]), {}, [])
    rows = _states(model, [form.names[u] for u in local.parents])
    if local.regression:
        cells = form.regressions.cells(fitted.regressions, local.regression.name)
        return _regression(cells, rows, local.regression.inputs)
    inputs, scores = _linear_scores(model._compiled, local, fitted)
    terms, likelihood = name_index(["intercept", *inputs]), form.likelihoods.get(local.variable)
    if likelihood is None and not inputs:
        return labelled(softmax(scores, axis=-1), rows, _own_states(model, v))
    if isinstance(likelihood, FixedNormal):
        noise = np.full((len(scores), 1), likelihood.variance)
        return _regression(np.hstack([scores[..., 0], noise]), rows, inputs)
    if isinstance(likelihood, Normal) and not scores[:, 1:, 1].any():
        noise = -0.5 / scores[:, :1, 1]
        return _regression(np.hstack([scores[..., 0] * noise, noise]), rows, inputs)
    if likelihood is not None and scores.shape[-1] == 1:
        return labelled(scores, rows, terms)
    own = pd.RangeIndex(scores.shape[-1], name="statistic") if likelihood else _own_states(model, v)
    return labelled(scores, rows, product_index([terms, own]))


def _linear_scores(form: Form, local: Local, fitted: Fitted) -> tuple[list[Label], Floats]:
    """The inputs, and a (cells, 1 + inputs, states or statistics) array of their coefficients."""
    axes = [*local.parents, local.variable]
    name, shape = form.names[local.variable], [form.sizes[u] for u in axes]
    check_table(shape, f"the cpd of {name!r}", 8)
    intercept, slopes = np.zeros(shape), dict[Label, Floats]()

    def spread(table: Floats, scope: Sequence[int]) -> Floats:
        table = table.reshape([form.sizes[u] for u in scope])
        ordered = table.transpose(np.argsort([axes.index(u) for u in scope]))
        return ordered.reshape([form.sizes[u] if u in scope else 1 for u in axes])

    for term in local.terms:
        block = form.blocks[term.block] if term.block >= 0 else None
        if not set(term.scope) <= set(axes) or not isinstance(block, LinearBlock | None):
            raise UnsupportedError(
                f"{name!r} depends on its inputs through a kernel or features, so it has no "
                "table of coefficients; use predict or predict_proba, or summary for its weights"
            )
        if block is None:
            start, stop = form.table_starts[term.number : term.number + 2]
            intercept += spread(fitted.tables[start:stop], term.scope)
            continue
        for u, table in zip(block.uses[term.number].inputs, fitted.blocks[term.block], strict=True):
            slopes[u] = slopes.get(u, np.zeros(shape)) + spread(table, term.scope)
    scores = np.stack([intercept, *slopes.values()], axis=-2)
    return list(slopes), scores.reshape(-1, *scores.shape[-2:])


def _regression(cells: Floats, rows: States, inputs: Sequence[Label]) -> pd.DataFrame:
    return labelled(cells, rows, name_index(["intercept", *inputs, "variance"]))


def _scalar(value: Any, v: Label) -> float:
    if np.ndim(value):
        raise UnsupportedError(f"{v!r} has no cpd, as `do` has set it to the vector {value}")
    return value


def _states(model: Any, variables: Sequence[Label]) -> States:
    return {u: model._labels[u].values for u in variables}


def _own_states(model: Any, v: Label) -> pd.Index:
    return model._labels[v].index.set_names([v])
