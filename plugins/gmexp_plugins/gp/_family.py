"""The `gp` family: roots are inputs, and every other node is a GP of its parents."""

from collections.abc import Hashable, Mapping
from inspect import signature
from typing import Any

import networkx as nx
import numpy as np

from gmexp import ModelError
from gmexp.likelihoods import (
    Categorical,
    FixedNormal,
    Likelihood,
    MultivariateNormal,
    Normal,
    Poisson,
)
from gmexp.plugin import Family, warn
from gmexp.plugin.latent import ConditionalModel

from ._classifier import GPClassifier
from ._gp import GP
from ._heteroscedastic import HeteroscedasticGPRegressor
from ._regressors import GPRegressor, PoissonGPRegressor

SPECIALISTS: dict[type, Any] = {
    FixedNormal: GPRegressor,
    Normal: HeteroscedasticGPRegressor,
    Categorical: GPClassifier,
    Poisson: PoissonGPRegressor,
}
# Options that are attributes by their own names. Any other is a key of `gp_options`, since a graph
# may have an `alpha` for drawing, or `bounds` on a map. So this list never grows.
ATTRIBUTES = ("kernel", "likelihood", "optimize", "n_inducing", "predictive", "random_state",
              "noise", "normalize_y", "noise_kernel", "max_variance", "label_kernel",
              "fit_intercept")  # fmt: skip
FURTHER = sorted(
    {name for kind in SPECIALISTS.values() for name in signature(kind).parameters} - {*ATTRIBUTES}
)


class GPFamily(Family):
    """A node's `likelihood` picks its estimator, and other attributes are that one's options."""

    directed = True
    options = ("optimize", "n_inducing", "random_state", "gp_options")
    estimators = (GP, *SPECIALISTS.values())
    attributes = {
        "node": ("parents", "exposure", "states", "output_group", "gp_options", *ATTRIBUTES)
    }

    def build(self, graph: nx.Graph) -> ConditionalModel:
        model = ConditionalModel(graph, _estimator)
        for node in graph:
            _warn_of_ignored(graph, node)
        return model


def _options(graph: nx.Graph, node: Hashable | None = None) -> dict[str, Any]:
    """The estimator's options that a node gives; or without one, that the graph gives."""
    given, owner = (graph.graph, "the graph") if node is None else (graph.nodes[node], repr(node))
    further = {} if given.get("gp_options") is None else given["gp_options"]
    if not isinstance(further, Mapping) or further.keys() - {*FURTHER}:
        raise ModelError(
            f"the gp_options of {owner} are {further!r:.80}; give a dict whose keys are among "
            + ", ".join(map(repr, FURTHER))
        )
    return {name: given[name] for name in ATTRIBUTES if name in given} | dict(further)


def _warn_of_ignored(graph: nx.Graph, node: Hashable) -> None:
    """Warn of a node's attributes that this family knows, and that do nothing on this node."""
    known = {name: graph.nodes[node].get(name) for name in ("exposure", "states", "output_group")}
    given = {k: value for k, value in (known | _options(graph, node)).items() if value is not None}
    used, reason = {"parents"}, "it has no parents, so it is an input and is read as numbers"
    if graph.pred[node]:
        estimator = _estimator(graph, node)
        used |= {"likelihood", "exposure", "output_group", *estimator.get_params(deep=False)}
        used |= {"states"} if isinstance(estimator, GPClassifier) else set()
        reason = f"its likelihood makes it a {type(estimator).__name__}, which has no such option"
    if ignored := [name for name in given if name not in used]:
        warn(f"{node!r} ignores {', '.join(map(repr, ignored))}: {reason}", UserWarning)
    likelihood = given.get("likelihood")
    if type(likelihood) is FixedNormal and given.get("noise") not in (None, likelihood.variance):
        warn(f"{node!r} ignores the variance of {likelihood!r}, as it has a noise", UserWarning)


def _estimator(graph: nx.Graph, node: Hashable) -> GP:
    """A node's own estimator; or for a group, one with the options that any of its nodes has."""
    shared, groups = graph.nodes[node].get("output_group"), graph.nodes(data="output_group")
    group = [node] if shared is None else [v for v, g in groups if g == shared and graph.pred[v]]
    each = [_own_estimator(graph, v) for v in group]
    if len(group) == 1:
        return each[0]
    options: dict[str, Any] = {}
    for v, estimator in zip(group, each, strict=True):
        if type(estimator) is not GPRegressor or estimator.alpha is not None:
            raise ModelError(f"{v!r} is in a group, which needs fixed normal noise and no alpha")
        own = _options(graph, v)
        for name in own.keys() & estimator.get_params(deep=False).keys() - {"noise"}:
            if not np.array_equal(options.setdefault(name, own[name]), own[name]):
                raise ModelError(f"the nodes in the group of {v!r} differ in {name!r}")
    noises = [estimator.get_params()["noise"] for estimator in each]
    if len(held := [noise for noise in noises if noise is not None]) not in (0, len(group)):
        raise ModelError(f"give a noise to each node in the group of {node!r}, or to none")
    return each[0].set_params(**options, noise=held or None)


def _own_estimator(graph: nx.Graph, node: Hashable) -> GP:
    given = _options(graph) | _options(graph, node)
    likelihood = given.get("likelihood")
    if likelihood is None or likelihood == "gaussian":
        likelihood = "fixed_normal"
    kind = Likelihood.named(likelihood) if isinstance(likelihood, str) else type(likelihood)
    if not issubclass(kind, Likelihood):
        raise ModelError(f"the likelihood of {node!r} is {likelihood!r}; give one, or its name")
    if kind is MultivariateNormal:
        raise ModelError(f"{node!r} is one column, so its likelihood cannot be of vectors")
    if "exposure" in graph.nodes[node] and kind is not Poisson:
        raise ModelError(f"{node!r} has an exposure, which only a Poisson likelihood takes")
    if isinstance(likelihood, FixedNormal):
        given.setdefault("noise", likelihood.variance)
    estimator = SPECIALISTS[kind]() if kind in SPECIALISTS else GP(likelihood=likelihood)
    options = given.keys() & estimator.get_params(deep=False)
    return estimator.set_params(**{name: given[name] for name in options})
