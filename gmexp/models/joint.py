"""What joint models share, whether their variables are discrete or real."""

import sys
from collections.abc import Collection, Mapping
from itertools import islice
from os import PathLike
from typing import Any, ClassVar, Self

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmexp._base import html, registry
from gmexp._base.caching import cached_property
from gmexp._base.errors import (
    ImpossibleEvidenceError,
    ModelError,
    NotFittedError,
    UnsupportedError,
    warn,
)
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.frames import Data
from gmexp.data.shards import Shards, training_frames
from gmexp.data.states.variables import position_of
from gmexp.inference.engine import Engine
from gmexp.inference.importance.method import Importance
from gmexp.inference.methods import IMPORTANCE, checked_options, choose, options_of, switched
from gmexp.learning.settings import FitSettings
from gmexp.structure.graphs import PackedGraph, copy_graph

from .protocol import Description, Model, ModelFamily
from .time.unrolled import Delegate

NOTHING_POSSIBLE = "the model gives every assignment probability zero"
PACKED_FROM = 5_000  # nodes


class _Result:
    """Something that `fit` leaves, which says why if it is absent, and warns if it is rough.

    One that is costly is left as a function, and is computed when it is first read.
    """

    def __init__(self, needs: str, rough: str = "") -> None:
        self.needs, self.rough = needs, rough

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        if self.name not in vars(model):
            raise NotFittedError(f"there is no {self.name} until {self.needs}")
        if self.rough and vars(model).get("_had_gaps"):
            warn(f"the data had gaps, so {self.name} is approximate: {self.rough}", UserWarning)
        if callable(compute := vars(model)[self.name]):
            try:
                vars(model)[self.name] = compute()
            except UnsupportedError as reason:
                raise NotFittedError(f"there is no {self.name}, as {reason}") from None
        return vars(model)[self.name]

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self.name] = value


class JointModel(Model):
    """A distribution over the nodes of a graph.

    The graph, with the parameters written on it, is the source of truth: saving, pickling and
    `fit` all go through it.
    """

    # What `fit` may leave besides parameters. It is saved, and the next fit drops it.
    _RESULTS: ClassVar[tuple[str, ...]] = (
        "fit_report_",
        "search_report_",
        "alpha_",
        "posterior_",
        "log_marginal_likelihood_",
        "_had_gaps",
        "_seen",  # the statistics behind standard errors
    )
    fit_report_ = _Result("a fit")
    search_report_ = _Result("a search by learn_structure")
    alpha_ = _Result("a lasso search by learn_structure")
    posterior_ = _Result("a fit with a conjugate prior", "it takes expected statistics as seen")
    log_marginal_likelihood_ = _Result("a fit with a conjugate prior", "Cheeseman and Stutz's")

    states: Any
    infer: Any
    _exact: Any  # the exact engine at the model's own parameters
    _network: Any  # what importance sampling runs on; None unless the model is directed

    def __init__(self, family: ModelFamily, graph: nx.Graph) -> None:
        self._family, self._graph = family, graph
        self._positions = {variable: position for position, variable in enumerate(graph)}

    @cached_property
    def _graph(self) -> nx.Graph:
        return vars(self)["_packed"].unpacked()

    @property
    def variables(self) -> list[Label]:
        """The nodes, in order."""
        return list(self._positions)

    @property
    def inputs(self) -> list[Label]:
        """The covariates: the columns that the model is conditioned on."""
        return []

    @property
    def graph(self) -> nx.Graph:
        """A copy that carries the family, its options and the current parameters."""
        return copy_graph(self._graph)

    def fit(
        self,
        data: Data,
        *,
        prior: Any = None,
        method: str = "exact",
        sample_weight: ArrayLike | None = None,
        tol: float | None = None,
        max_iter: int = 1000,
        seed: Seed = 0,
        n_init: int | None = None,
        optimizer: str | None = None,
        n_jobs: int | None = None,
        **options: Any,
    ) -> Self:
        """Learn the parameters, and any undeclared states, in place. Returns the model.

        Missing values are summed or integrated out. A DAG takes a conjugate `prior`, or a dict of
        one for each node: a `Dirichlet` for tables, and a `NormalGamma` or a `NormalWishart` for
        Gaussians. Any other model takes a `Normal` on its weights. An `optimizer`, "lbfgs" or
        "newton", is used even where there is a closed form.
        """
        frames = training_frames(data, self._columns, sample_weight)
        options = with_jobs(options, frames.task_jobs(n_jobs))
        settings = FitSettings(prior, method, optimizer, tol, max_iter, seed, n_init, options)
        return self._fit(frames, settings)

    def log_partition(
        self,
        theta: ArrayLike | None = None,
        *,
        return_grad: bool = False,
        method: str = "exact",
        **options: Any,
    ) -> Any:
        """The log-partition `g` at `theta`, or at the model's own; with `return_grad`, `(g, mu)`.

        A (batch, size) `theta` gives a (batch,) `g` and a (batch, size) `mu`. Where a Gaussian's
        precision is not positive definite, they are infinity and NaN.
        """
        if theta is None and not return_grad:
            return self._log_normaliser(self._engine(method, options))
        thetas = None if theta is None else self._checked_theta(theta)
        if thetas is not None and thetas.ndim == 2:
            engine = self._engine_at(np.zeros(thetas.shape[1]), method, options)
            both = engine.checked(engine.batch(thetas, return_grad))
            return both if return_grad else both[0]
        engine = self._engine_at(thetas, method, options)
        return engine.checked(engine.moments() if return_grad else engine.log_partition())

    def expected_statistics(
        self, theta: ArrayLike | None = None, *, method: str = "exact", **options: Any
    ) -> Floats:
        """`mu`, the gradient of `g`, shaped as `theta`: each scope's marginal, or raw moments."""
        thetas = None if theta is None else self._checked_theta(theta)
        if method == "exact" and not self._family.real:
            return self.log_partition(thetas, return_grad=True, **options)[1]
        if thetas is not None and thetas.ndim == 2:
            rows = [self.expected_statistics(row, method=method, **options) for row in thetas]
            return np.reshape(rows, thetas.shape)
        engine = self._engine_at(thetas, method, options)
        solution = engine.run(engine.no_evidence)  # a sampler has statistics, and no `g`
        if not solution.possible:
            raise ImpossibleEvidenceError(NOTHING_POSSIBLE)
        return engine.checked(solution.statistics())

    def cpd(self, v: Label) -> pd.DataFrame:
        """The distribution of `v` in a DAG, with a row for each state of its discrete parents.

        The columns of a table are the states of `v`. Those of a Gaussian node are `intercept`,
        the slope of each real parent under its name, and `variance`. Any other regression has the
        intercept and slopes of its natural parameter; a softmax has them for each of its states.
        """
        from .reports.cpds import cpd_of

        return cpd_of(self, v)

    def summary(self) -> str:
        """Text to print: each node's `cpd`, or undirected potentials, with standard errors."""
        from .reports.printout import summary_of

        return summary_of(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file in the format that the suffix names. `.gmexp` keeps everything."""
        self._family.save_model(self, path)

    def describe(self) -> Description:
        graph, states, unknown = self._graph, self.states, "real" if self._family.real else "label"
        columns = {variable: states.get(variable, unknown) for variable in graph}
        facts = self._is_fitted(), vars(self).get("fit_report_"), graph, columns
        return Description(graph.graph["family"], "evidence", *facts, generative=True)

    def saved_content(self) -> dict[str, Any]:
        return {"graph": self._graph, "state": self.get_state()}

    def plain_graph(self) -> nx.Graph:
        """The same distribution in a built-in family, for formats that know no others."""
        return self._graph

    def get_state(self) -> dict[str, Any]:
        """What the last fit found, other than the parameters."""
        found = {name: vars(self)[name] for name in self._RESULTS if name in vars(self)}
        return {name: value for name, value in found.items() if not callable(value)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Undo `get_state`."""
        self.__dict__.update({name: state[name] for name in self._RESULTS if name in state})

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled(self._family, self.saved_content())

    def __repr__(self) -> str:
        graph = self._graph
        return (
            f"<{graph.graph['family']} model: {len(graph)} variables, "
            f"{graph.number_of_edges()} edges{'' if self._is_fitted() else ', not fitted'}>"
        )

    def _repr_html_(self) -> str:
        graph, directed = self._graph, self._graph.is_directed()
        columns, words = self.describe().columns, {"real": ["real"], "label": ["(from the data)"]}
        rows = [
            [
                html.text(variable),
                html.some(words[kind] if isinstance(kind := columns[variable], str) else kind),
                html.some(graph.pred[variable] if directed else graph.adj[variable]),
            ]
            for variable in islice(graph, html.MOST_ROWS)
        ]
        headings = ["variable", "states", "parents" if directed else "neighbours"]
        return html.table(self, headings, rows, len(graph))

    @property
    def _columns(self) -> Collection[Label]:
        """The columns that `fit` reads."""
        return self._positions

    def _fit(self, frames: Shards, settings: FitSettings) -> Self:
        raise NotImplementedError

    def _checked_theta(self, theta: ArrayLike) -> Floats:
        """A user's natural parameters, or rows of them."""
        raise NotImplementedError

    def _engine_at(self, theta: Floats | None, method: str, options: dict[str, Any]) -> Engine:
        """An engine whose statistics are laid out as `theta` is. None is the model's own."""
        raise NotImplementedError

    def _engine(self, method: str, options: dict[str, Any], n_jobs: int | None = None) -> Any:
        """The engine of a query."""
        options = with_jobs(options, n_jobs)
        if method == "exact" and not options:
            return self._exact
        return switched(self._exact, method, options)

    def _sampler(self, method: str, options: dict[str, Any], n_jobs: int | None = None) -> Any:
        """Importance sampling, if that is the method and the model is directed; or else None."""
        if method != IMPORTANCE or self._network is None:
            return None
        options = with_jobs(options, n_jobs)
        return checked_options(Importance, method, options)(self._network, **options)

    def _sample_by(
        self, n: int, seed: Seed, method: str, options: dict[str, Any], real: bool = False
    ) -> pd.DataFrame:
        """Draws from a method's posterior. If its run is random, that takes the seed too."""
        if method == IMPORTANCE or "seed" in options_of(choose(method, options, real)):
            options = {**options, "seed": seed}
        return self.infer(method=method, **options).sample(n, seed=seed)

    def _log_normaliser(self, engine: Engine) -> float:
        return log_partition_of(engine)

    def _given_weights(self) -> Mapping[Label, Any]:
        given = self._graph.graph.get("weights")
        given = given.to_dict() if isinstance(given, pd.Series) else given or {}
        if not isinstance(given, Mapping):
            raise ModelError(f"the graph's weights must be a dict by name, not {given!r}")
        return given

    def _is_fitted(self) -> bool:
        raise NotImplementedError

    def _position(self, variable: Label) -> int:
        return position_of(variable, self._positions)

    def _graph_with(self, weights: dict[Label, Any]) -> nx.Graph:
        """A copy of the graph, on which the family has written these weights."""
        graph = self.graph
        graph.graph.pop("weights", None)  # they would win over what the family writes elsewhere
        self._family.write(graph, weights)
        return graph

    def _rebuilt(self, graph: nx.Graph, results: Mapping[str, Any]) -> Any:
        """A new model of a fitted graph, with the fit's other results."""
        fitted = self._family.build(graph)
        fitted.set_state(results)
        if "fit_report_" in results:
            results["fit_report_"].warn_if_unconverged()  # which the user may have made an error
        return fitted

    def _adopt(self, fitted: Any) -> Self:
        """Become `fitted`: the last step of a fit, and the first to change this model."""
        self.__class__, self.__dict__ = type(fitted), fitted.__dict__
        return self


def pack_graph(model: Any) -> None:
    """Pack a large joint model's graph, which is most of its memory, until something reads it."""
    if isinstance(model, JointModel) and len(model._positions) >= PACKED_FROM:
        vars(model)["_packed"] = PackedGraph(model._graph)
        del model._graph


def log_partition_of(engine: Engine) -> float:
    return engine.checked(engine.log_partition())


def with_jobs(options: dict[str, Any], n_jobs: int | None) -> dict[str, Any]:
    """A method's options, with `n_jobs` among them if it was given."""
    return options if n_jobs is None else {**options, "n_jobs": n_jobs}


def not_fitted(what: str) -> NotFittedError:
    return NotFittedError(f"{what}; give them on the graph, or call fit")


def unpickled(family: Any, content: Mapping[str, Any]) -> tuple[Any, ...]:
    """What `__reduce__` gives. A class travels better than a name, which may be unregistered."""
    kind = type(family.family if isinstance(family, Delegate) else family)
    importable = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return _unpickle, (kind if importable else content["graph"].graph["family"], content)


def _unpickle(family: Any, content: Mapping[str, Any]) -> Any:
    kind = registry.find(registry.FAMILIES, family) if isinstance(family, str) else family
    return kind().restore(content)
