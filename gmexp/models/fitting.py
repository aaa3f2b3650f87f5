"""The stages of `fit`, for any model that may have labels.

The data first completes the graph, with the edges of bins, undeclared states, and whatever the
family prepares. Each stage builds a new model, so a fit that fails leaves the user's unchanged.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import networkx as nx

from gmexp._base.errors import DataError, TooLargeError
from gmexp._base.types import Label
from gmexp.data.shards import Shards, sample_frame
from gmexp.data.states.bins import quantile_edges, unlearnt_bins
from gmexp.data.states.discovery import (
    BIN_IT,
    discover_states,
    undeclared_labels,
    warn_of_measurements,
)
from gmexp.learning.settings import FitSettings
from gmexp.priors.tables import states_in
from gmexp.structure.graphs import copy_graph

if TYPE_CHECKING:
    from .discrete import DiscreteModel


def fitted_to(model: "DiscreteModel", frames: Shards, settings: FitSettings) -> "DiscreteModel":
    """A new model, fitted to the frames."""
    if counts := unlearnt_bins(model._graph.nodes, model._labels):
        return _with_bins(model, frames, counts)._fit(frames, settings)
    in_prior, shards = states_in(settings.prior), None
    is_refit = model._has_states and model._declared is not None
    if is_refit and type(frames) is Shards and not in_prior:  # Dask would raise too late
        with suppress(DataError):  # most refits bring no new state, and need no search
            shards = model._encoded(frames, settings)
    is_declared = model._has_states and not is_refit and (not model._real or model._is_fitted())
    if shards is None and not is_declared:
        model = _with_states(model, frames, in_prior)
    model = _prepared(model, frames)
    return with_weights(model, *model._learn(frames, settings, shards))


def with_weights(
    model: "DiscreteModel", weights: dict[Label, Any], results: dict[str, Any]
) -> "DiscreteModel":
    """A new model with these weights, and with a fit's other results."""
    if model._declared is not None:
        results = {**results, "_declared": model._declared}
    fitted = model._rebuilt(model._graph_with(weights), results)
    if (before := vars(model).get("_form")) is not None:
        fitted._form.cliques.share_plans(before.cliques)
    return fitted


def _with_bins(
    model: "DiscreteModel", frames: Shards, counts: Mapping[Label, int]
) -> "DiscreteModel":
    graph = model.graph
    for v, count in counts.items():
        graph.nodes[v]["bins"] = quantile_edges(frames, v, count, model._labels.get(v))
    return model._family.build(graph)


def _with_states(
    model: "DiscreteModel", frames: Shards, in_prior: Mapping[Label, Any]
) -> "DiscreteModel":
    declared = model._graph if model._declared is None else model._declared
    unknown = undeclared_labels(declared, model._real, frames)
    known = model._fresh_states()
    found, measured = discover_states(frames, unknown, known, in_prior)
    if all(set(states) == set(known.get(v, ())) for v, states in found.items()):
        return model
    graph = copy_graph(declared)
    nx.set_node_attributes(graph, found, "states")
    try:
        model = model._family.build(graph)
        model._check_size()
    except TooLargeError as error:
        if measured:
            raise TooLargeError(f"{error}; if {measured[0]!r} is real, {BIN_IT}") from None
        raise
    warn_of_measurements(measured, found)
    model._declared = declared
    return model


def _prepared(model: "DiscreteModel", frames: Shards) -> "DiscreteModel":
    """The model with the node attributes that its family sets from a sample of the rows."""
    given = model._family.prepare(model._graph, model.states, partial(sample_frame, frames))
    if not given:
        return model
    graph = model.graph
    nx.set_node_attributes(graph, given)
    prepared = model._family.build(graph)
    prepared._declared = model._declared
    return prepared
