"""Classification by a mixed network in which the class is a parent of every feature."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

import gmexp
from gmexp import ModelError
from gmexp.plugin import Labels, check_count, warn
from gmexp.plugin.estimator import Description, Estimator
from gmexp.priors import Dirichlet, NormalGamma

from ._features import coded, label_columns, numbers, read_classes, read_table, read_weights

STRUCTURES = "naive", "tan", "search"
FEW_ROWS = 25
FLAT = (
    1e-30  # the strength of a prior that leaves an intercept, or the classes' shares, to the data
)


class BayesianNetworkClassifier(ClassifierMixin, Estimator):
    """A Bayesian network classifier, for columns of labels and of numbers with missing values.

    structure: "naive" has no edge between features, "tan" joins them in a Chow-Liu tree, and
        "search" gives them the edges of best BIC, with at most `max_parents` beside the class.
    categorical: names or positions of columns whose numbers are labels, or "all". Categorical,
        boolean and text columns always are. A label that training did not have counts as missing.
    alpha: the pseudo-count of each cell of a feature's table. Unless the structure is naive, each
        regression also has a prior that is worth so many rows.
    var_smoothing: the share of a variance that is added to it; if naive, of the largest variance.

    After `fit`, `model_` is the `mixed_dag`, and `target_` the name of its node for the class.
    """

    family = "mixed_dag"

    def __init__(
        self,
        structure: str = "tan",
        *,
        categorical: Any = None,
        alpha: float = 1.0,
        var_smoothing: float = 1e-9,
        max_parents: int | None = 3,
        random_state: Any = 0,
    ) -> None:
        self.structure, self.categorical, self.alpha = structure, categorical, alpha
        self.var_smoothing, self.max_parents = var_smoothing, max_parents
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the graph and its parameters. A row counts as often as its weight."""
        self._check_options()
        fresh = type(self)()  # takes the columns' names, so that a refused fit changes nothing
        table = read_table(fresh, X, fitting=True)
        classes, codes = read_classes(y, X, len(table))
        weights = read_weights(sample_weight, X, len(table))
        rows, target = _features(table, self.categorical, weights > 0), "class"
        while target in table:
            target += "_"
        codes, weights = codes[weights > 0], weights[weights > 0]
        rows.insert(0, target, coded(pd.Series(classes[codes]), classes[np.unique(codes)].tolist()))
        graph = self._graph(rows, weights)
        model = gmexp.compile(graph, self.family).fit(
            rows,
            prior=self._priors(graph, rows, weights),
            sample_weight=None if sample_weight is None else weights,
            seed=self.random_state,
        )
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update({k: v for k, v in vars(fresh).items() if k.endswith("_")})
        self.classes_, self.target_, self.model_ = classes, target, model
        self.fit_report_ = model.fit_report_
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The (n, classes) probabilities, with missing values summed or integrated out."""
        self.check_fitted()
        table, states = read_table(self, X, fitting=False), self.model_.states
        columns: dict[str, Any] = {self.target_: np.full(len(table), np.nan)}
        for v in table.columns.intersection(self.model_.variables):
            columns[v] = coded(table[v], states[v]) if v in states else numbers(table[v], repr(v))
        found = self.model_.predict_proba(pd.DataFrame(columns), self.target_).to_numpy()
        result = np.zeros((len(table), len(self.classes_)))  # a class may have had no weight
        result[:, Labels(self.classes_, "y").encode(states[self.target_])] = found
        return result

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        """The log of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def describe(self) -> Description:
        if not self.__sklearn_is_fitted__():
            return super().describe()
        network = self.model_.describe()
        columns = {v: kind for v, kind in network.columns.items() if v != self.target_}
        return replace(super().describe(), columns=columns, graph=network.graph)

    def saved_content(self) -> dict[str, Any]:
        """That of the network, which `MixedDAG.restore` puts back inside the classifier."""
        state = self.get_state()
        network = state.pop("model_").saved_content() if "model_" in state else {}
        return network | {"classifier": {"options": self.get_params(), "state": state}}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _check_options(self) -> None:
        if self.structure not in STRUCTURES:
            raise ModelError(f"structure is {self.structure!r}; choose one of {STRUCTURES}")
        for name in "alpha", "var_smoothing":
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) < np.inf):
                raise ModelError(f"{name} is {value!r}; it must be a positive number")
        if self.max_parents is not None:
            check_count(self.max_parents, "max_parents")

    def _graph(self, rows: pd.DataFrame, weights: np.ndarray) -> nx.DiGraph:
        """The class is the first column. No number is a parent of a label, so all is exact."""
        target, *features = rows
        graph = nx.empty_graph(rows, nx.DiGraph)
        graph.add_edges_from((target, v) for v in features)
        if self.structure != "naive" and self.max_parents != 0:
            graph.add_edges_from(self._learnt_edges(rows, weights))
        for v in graph:
            graph.nodes[v]["parents"] = list(graph.pred[v])
        for v in rows.select_dtypes("category"):
            graph.nodes[v]["states"] = rows[v].cat.categories.tolist()
        return graph

    def _learnt_edges(self, rows: pd.DataFrame, weights: np.ndarray) -> list[tuple[str, str]]:
        target, real = rows.columns[0], list(rows.select_dtypes("float"))
        if real:  # a copy of a row does not help to determine a regression
            copies = rows.groupby(list(rows), observed=True, dropna=False).ngroup()
            weights = np.bincount(copies, weights)
            rows = rows.iloc[np.unique(copies, return_index=True)[1]]
            rows = rows.drop(columns=_unbounded(rows[real], rows[target]))
        if rows.shape[1] < 3 or rows[target].nunique() < 2:
            return []
        model = gmexp.learn_structure(
            rows,
            self.family,
            method="chow_liu" if self.structure == "tan" else "search",
            required=[(target, v) for v in rows.columns[1:]],
            max_parents=None if self.max_parents is None else self.max_parents + 1,
            sample_weight=None if (weights == 1).all() else weights,
            prior={v: NormalGamma() if v in real else Dirichlet() for v in rows},
            seed=self.random_state,
            progress=False,
        )
        return list(model.graph.edges)

    def _priors(self, graph: nx.DiGraph, rows: pd.DataFrame, weights: np.ndarray) -> dict[str, Any]:
        """A `NormalGamma` of shape `1 + k / 2` and rate `s / 2` adds k rows with squares s."""
        (target, *_), real = rows, rows.select_dtypes("float")
        priors: dict[str, Any] = {v: Dirichlet(self.alpha) for v in rows if v not in real}
        priors[target] = Dirichlet(FLAT)
        codes, classes = rows[target].cat.codes.to_numpy(), graph.nodes[target]["states"]
        counts, means, whole, within = {}, {}, {}, {}
        for v, column in real.items():
            x, w = column.fillna(0).to_numpy(), weights * column.notna().to_numpy()
            counts[v], means[v] = np.bincount(codes, w), np.average(x, weights=w)
            centres = np.bincount(codes, w * x) / np.where(counts[v] > 0, counts[v], 1)
            whole[v] = np.average((x - means[v]) ** 2, weights=w)
            within[v] = np.average((x - centres[codes]) ** 2, weights=w)
            within[v] += self.var_smoothing * whole[v]
        added = self.var_smoothing * max(whole.values(), default=0)
        for v in real:
            if self.structure == "naive":
                squares = np.where(counts[v] > 0, added * counts[v], 2 * whole[v])
                each = (NormalGamma(means[v], FLAT, 1, own / 2) for own in squares)
                priors[v] = dict(zip(classes, each, strict=True))
            else:
                ridge = [self.alpha * within[u] for u in graph.pred[v] if u in real]
                location, strength = [means[v]] + [0] * len(ridge), np.diag([FLAT, *ridge])
                shape, rate = 1 + self.alpha / 2, self.alpha * within[v] / 2
                priors[v] = NormalGamma(location, strength, shape, rate)
        return priors


def _unbounded(real: pd.DataFrame, classes: pd.Series) -> list[str]:
    """The columns that a search cannot score: constant in every class, or in one that is small."""
    groups = real.groupby(classes, observed=True)
    is_constant = ~(groups.var() > 1e-10 * (groups.mean() - real.mean()) ** 2)
    is_small = groups.size().between(2, FEW_ROWS)
    return list(real.columns[is_constant.all() | is_constant[is_small].any()])


def _features(table: pd.DataFrame, categorical: Any, used: np.ndarray) -> pd.DataFrame:
    """The `used` rows as categoricals and floats, without the columns that tell nothing."""
    labels, columns = label_columns(table, categorical), {}
    for v, column in table.items():
        column = (column if v in labels else pd.Series(numbers(column, repr(v))))[used]
        if (distinct := column.nunique()) < 2:
            continue
        if v not in labels:
            columns[v] = column.to_numpy()
        elif distinct > 0.9 * max(column.count(), 20):
            warn(f"{v!r} has another label in nearly every row, so it is left out", UserWarning)
        else:
            columns[v] = coded(column, Labels.discover(column, repr(v)).values)
    return pd.DataFrame(columns, pd.RangeIndex(used.sum()))
