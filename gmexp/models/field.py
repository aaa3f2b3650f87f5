"""A conditional random field: which potentials sit on which cliques, whatever the structure."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple, Self

import networkx as nx
import numpy as np
import pandas as pd

from gmexp._base.checks import check_count, generator
from gmexp._base.errors import DataError, ModelError, UnsupportedError, figure, listing
from gmexp._base.memory import check_memory
from gmexp._base.types import Label
from gmexp.data.bags import example_shards, over_examples, pilot
from gmexp.data.label_graphs import in_node_order, read_edges
from gmexp.data.labels import Labels
from gmexp.data.shards import is_dask
from gmexp.data.tagging import entity_scores
from gmexp.data.tokens import FeatureReader, as_sequences, warn_if_bare, warn_if_measurements
from gmexp.inference.chains.engine import Chains
from gmexp.inference.chains.examples import ChainLayout, ExampleLayout, GraphLayout, Plans
from gmexp.kernels import Kernel
from gmexp.learning.chains.field import Blocks, FieldObjective, edge_rows, score
from gmexp.learning.chains.observations import Observations
from gmexp.optimize.report import FitReport
from gmexp.potentials.kernel_scoring import make_potential
from gmexp.potentials.label_kernel import label_gram
from gmexp.potentials.lengthscales import SCALED, scaled_kernel
from gmexp.potentials.scoring import LabelTable, seen_pairs

from .estimator import Estimator
from .field_checks import check_size, probe, warn_if_flat, warn_if_forbidden
from .field_shards import PILOT, Census, Spread, can_spread
from .field_weights import OWNER, Fitted, Weights
from .protocol import Description


class Examples(NamedTuple):
    layout: ExampleLayout
    features: list[Any]  # one sequence for each example
    kinds: list[Any]


class ConditionalField(Estimator):
    """p(labels | features) on a chain or a graph for each example.

    A subclass's constructor sets the options that it offers, of those that `ChainCRF` and
    `GraphCRF` have; the others keep these values. It may also replace the three methods below.
    """

    kernel: Kernel | str | None = None
    edge_kernel: Kernel | str | None = None
    label_kernel: Any = None
    c1: float = 0.0
    c2: float = 1.0
    c2_transitions: float | None = None
    all_possible_transitions: bool = False
    all_possible_states: bool = False
    fit_start: bool = False
    emission: Any = None
    n_inducing: int | None = None
    method: str = "exact"
    method_options: Mapping[str, Any] | None = None
    warm_start: bool = False
    tol: float = 1e-7
    max_iter: int = 2000
    n_jobs: int | None = None
    random_state: Any = 0

    def read_examples(self, X: Any) -> tuple[Any, Sequence[nx.Graph] | None]:
        """Each example's features, and each one's graph of labels; None stands for chains."""
        return X, None

    def allowed_transitions(self, labels: Sequence[Label]) -> np.ndarray | None:
        """Booleans: whether each label may come first (row 0), and after each label."""
        return None

    def allowed_last(self, labels: Sequence[Label]) -> np.ndarray | None:
        """Booleans: whether each label may end a chain."""
        return None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Minimise `-sum log p(y | x) + c1 |w|_1 + c2 |w|^2`. A label of None is summed out.

        `X` may be a Dask Bag of `(x, labels)`, or go with a Bag `y`.
        """
        bag = None
        if is_dask(X):
            shards, spread = example_shards(X, y), can_spread(self)
            X, y = pilot(shards, PILOT if spread else None)
            bag = Spread(self, shards) if spread else None
        self._warn_if_bare(X, y, None)
        examples = self._examples(X, None)
        layout, ragged, kinds = examples.layout, examples.layout.ragged, examples.kinds
        column = ragged.join(y)
        if not ragged.n_tokens:
            raise DataError(
                f"there is nothing to fit: no {ragged.nouns[0]} has a {ragged.nouns[1]}"
            )
        labels = Labels.discover(bag.labels if bag else column, OWNER)
        check_size(layout, len(labels), self.edge_kernel is not None, fitting=True)
        warn_if_measurements(labels.values, len(column), "the labels in y", "bin them, or regress")
        self._check_options()
        codes = labels.encode(column, ragged.place)
        if (allowed := self.allowed_transitions(labels.values)) is not None:
            last = self.allowed_last(labels.values)
            warn_if_forbidden(np.asarray(allowed, bool), last, layout, codes, labels)
        earlier = self._fitted if self.warm_start and self.__sklearn_is_fitted__() else None
        reader, rows = self._learn_features(examples, earlier and earlier.reader)
        probes = [] if self.kernel is None else [probe(rows)]
        if self.edge_kernel is not None:
            probes += [probe(edge_rows(layout, rows, kind)) for kind in range(layout.n_kinds)]
        problem: FieldObjective
        if bag:
            reader, kinds, problem = bag.problem(layout, reader, rows, labels)
        else:
            census = self._census(layout, reader, rows, labels, codes)
            potentials = self._potentials(layout, rows, labels, census)
            problem = FieldObjective(layout, codes, potentials, self.n_jobs)
            del rows, potentials  # the shards have copies, and the optimiser needs the room
        start = None if earlier is None else self._warm(earlier, reader, labels, kinds)
        steps = problem.steps(ragged.n_tokens)
        blocks, report = problem.solve(
            start, steps, tol=self.tol, stall=self.tol, max_iter=self.max_iter, l1=self.c1 or None
        )
        report.warn_if_unconverged()
        if self.kernel is not None:
            warn_if_flat("kernel", blocks.nodes, *probes.pop(0), self.c2)
        for function, sample in zip(blocks.edges, probes, strict=True):
            warn_if_flat("edge_kernel", function, *sample, self._c2_transitions)
        self._install(Fitted(labels, reader, blocks, kinds, layout.symmetric), report)
        return self

    def predict(self, X: Any, y: Any = None) -> list[list[Any]]:
        """Return the most probable labels of each example, keeping those that `y` gives."""
        return self._best(*self._infer(X, y))

    def predict_k_best(self, X: Any, k: int) -> list[list[list[Any]]]:
        """Return up to `k` label lists for each sequence, the most probable first."""
        layout, chains = self._infer(X, None)
        if not isinstance(chains, Chains):
            raise UnsupportedError("predict_k_best is for chains; predict gives a graph's best")
        longest = int(layout.ragged.lengths.max(initial=0))
        most = min(check_count(k, "k", 1), len(self.classes_) ** min(longest, 64))
        each = 3 * layout.ragged.n_tokens + 8 * len(layout.ragged.lengths)  # as Python lists
        check_memory(most * each, f"a list of the {figure(most)} best labellings", "ask for fewer")
        scores, paths = chains.k_best(k)
        chains.check_possible(scores[:, 0])
        columns = layout.ragged.split(self._fitted.labels.array.take(paths).T)
        counts = (scores > -np.inf).sum(axis=1)
        return [labels.T[:count].tolist() for labels, count in zip(columns, counts, strict=True)]

    def predict_marginals(self, X: Any, y: Any = None) -> list[np.ndarray]:
        """Return a (tokens, classes) array for each example, given the labels in `y`."""
        layout, query = self._infer(X, y)
        found = query.expectations(pairwise=False)
        query.check_possible(found.log_partition)
        return layout.ragged.split(found.unary)

    def log_prob(self, X: Any, y: Any = None) -> np.ndarray:
        """Return the (examples,) values of log p(y | x), with labels of None summed out."""
        if is_dask(X):
            return over_examples(self.log_prob, X, y)
        layout, scores = self._scores(X, apart=True)
        codes = self._fitted.labels.encode(layout.ragged.join(y), layout.ragged.place)
        free, clamped = (layout.infer(scores, labels, self.n_jobs) for labels in (None, codes))
        whole, part = free.log_partition(), clamped.log_partition()
        (clamped if free.converged else free).check_possible(whole)
        return part - whole

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the known labels that `predict` gets right.

        `sample_weight` weighs the examples.
        """
        X = list(X) if isinstance(X, Iterator) else X
        predicted = self.predict(X)
        ragged = self._examples(X, self._fitted).layout.ragged
        truth = ragged.join(y)
        weights = np.repeat(ragged.weights(sample_weight, X), ragged.lengths)
        known = ~pd.isna(truth) & (weights > 0)
        if not known.any():
            raise DataError("y has no known label to score against")
        right = ragged.join(predicted)[known] == truth[known]
        return float(np.average(right, weights=weights[known]))

    def score_entities(self, X: Any, y: Any) -> pd.DataFrame:
        """Return the precision, recall, F1 and support of the entities that `predict` tags.

        There is a row for each type, and a last one, "overall". See `entity_scores`.
        """
        layout, chains = self._infer(X, None)
        if not isinstance(chains, Chains):
            raise UnsupportedError("entities are runs of tokens, so only chains have them")
        predicted, ragged = self._best(layout, chains), layout.ragged
        return entity_scores(ragged.split(ragged.join(y)), predicted)

    @property
    def kernel_(self) -> Kernel | None:
        """The kernel on a token's features that the fit used: for a name, the scaled one."""
        if "kernel_" in vars(self):
            return vars(self)["kernel_"]
        self.check_fitted()
        given = self.kernel if isinstance(self.kernel, Kernel) else None
        return self._fitted.blocks.nodes.kernel or given

    @kernel_.setter
    def kernel_(self, kernel: Any) -> None:
        self.__dict__["kernel_"] = kernel  # an older subclass may keep one of its own

    @property
    def state_features_(self) -> Weights:
        """A dict of weights by `(attribute, label)`. An array's attributes are column numbers."""
        self.check_fitted()
        if self._fitted.blocks.nodes.kernel is not None:
            raise NoWeightsError(
                "a kernel's features are implicit, so they have no weights to read"
            )
        return self._fitted.state_features

    @property
    def transition_features_(self) -> Weights:
        """A dict of weights by `(previous, label)`, `(None, first label)` or `(kind, a, b)`."""
        self.check_fitted()
        return self._fitted.transition_features

    def save(self, path: str | PathLike[str]) -> None:
        """Write a `.gmexp` file. An option that is a function of labels is kept as its table."""
        plain = copy(self)
        if isinstance(table := self.label_kernel, pd.DataFrame):
            plain.label_kernel = table.to_dict()
        elif self.__sklearn_is_fitted__() and callable(table) and not isinstance(table, Kernel):
            labels = self._fitted.labels
            gram = pd.DataFrame(self._label_gram(labels), labels.index, labels.index)
            plain.label_kernel = gram.to_dict()
        Estimator.save(plain, path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.target_tags.required = True
        return tags

    def describe(self) -> Description:
        about = super().describe()
        symbols = isinstance(self.emission, str) and self.emission == "categorical"
        if self.emission is not None:
            about = replace(about, observations="label" if symbols else "real")
        if not about.fitted:
            return about
        tables = dict(zip(self._fitted.kinds, self._fitted.blocks.tables, strict=True))
        return replace(about, transitions=tables.get(None, np.zeros((len(self.classes_),) * 2)))

    def get_state(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return {}
        return self._fitted.get_state() | {"report": self.fit_report_}

    def set_state(self, state: dict[str, Any]) -> None:
        self._install(Fitted.from_state(state), state["report"])

    @property
    def _c2_transitions(self) -> float:
        return self.c2 if self.c2_transitions is None else self.c2_transitions

    def _warn_if_bare(self, X: Any, y: Any, fitted: Fitted | None) -> None:
        if self.emission is not None:
            width = getattr(fitted and fitted.reader, "columns", None)
            warn_if_bare(X, y, 1 if self.emission == "categorical" else width)

    def _label_gram(self, labels: Labels) -> np.ndarray:
        given = self.label_kernel
        if isinstance(given, Mapping):  # a labelled table, as `save` writes it
            return label_gram(lambda a, b: given[a][b], labels)
        return label_gram(given, labels)

    def _examples(self, X: Any, fitted: Fitted | None, apart: bool = False) -> Examples:
        """The structure of `X`. `apart` asks for each example's own log-partition."""
        features, graphs = self.read_examples(X)
        if graphs is None:
            sequences, ragged = as_sequences(features)
            return Examples(ChainLayout(ragged), sequences, [None])
        if not isinstance(self.method_options, Mapping | None):
            raise ModelError(f"method_options is {self.method_options!r}; give a dict, or None")
        sequences, ragged = as_sequences(features, ("example", "node"))
        symmetric = fitted.symmetric if fitted else not (graphs and graphs[0].is_directed())
        edges, tables, kinds = read_edges(
            graphs, ragged, symmetric, fitted.kinds if fitted else None
        )
        sequences = in_node_order(graphs, sequences, ragged)
        if isinstance(X, pd.Series):
            ragged.indexes[None] = X.index
        layout = GraphLayout(
            ragged,
            edges,
            tables,
            len(kinds),
            symmetric,
            self.method,
            self.method_options or {},
            # An approximate answer should not depend on what else is in the batch.
            joined=fitted is None or (self.method == "exact" and not apart),
            plans=fitted.plans if fitted else Plans(),
        )
        return Examples(layout, sequences, kinds)

    def _learn_features(self, examples: Examples, earlier: Any) -> tuple[Any, Any]:
        sequences, ragged = examples.features, examples.layout.ragged
        if self.emission is None:
            earlier = earlier if isinstance(earlier, FeatureReader) else None
            return FeatureReader.learn(sequences, ragged, earlier)
        if not isinstance(earlier, Observations):
            reader = Observations.learn(self.emission, sequences, ragged)
            earlier = reader.standardized(reader.values(sequences, ragged))
        return earlier, earlier.read(sequences, ragged)

    def _constrained(self, fitted: Fitted) -> Blocks:
        blocks, allowed = fitted.blocks, self.allowed_transitions(fitted.labels.values)
        if allowed is None:
            return blocks
        bans = np.where(allowed, 0, -np.inf)
        return blocks._replace(start=blocks.start + bans[0], tables=blocks.tables + bans[1:])

    def _census(
        self, layout: ExampleLayout, reader: Any, rows: Any, labels: Labels, codes: np.ndarray
    ) -> Census:
        size, pairs = len(labels), None
        named = getattr(reader, "vocabulary", None) is not None and self.kernel is None
        if named and not self.all_possible_states and self.label_kernel is None:
            pairs = seen_pairs(rows, codes, size)
        transitions = np.ones((layout.n_kinds, size, size), bool)
        if named and not self.all_possible_transitions:
            transitions = _seen_transitions(layout, codes, size)
        return Census(pairs, transitions, len(layout.firsts), len(layout.edges))

    def _potentials(
        self, layout: ExampleLayout, rows: Any, labels: Labels, census: Census
    ) -> Blocks:
        size = len(labels)
        mixing = None if self.label_kernel is None else self._label_gram(labels)
        c2 = self._c2_transitions
        shared: dict[str, Any] = {
            "n_inducing": self.n_inducing,
            "seed": generator(self.random_state),
            "n_jobs": self.n_jobs,
        }
        nodes = make_potential(
            rows,
            size,
            self.c2,
            kernel=_kernel_for(self.kernel, rows),
            mixing=mixing,
            pairs=census.pairs,
            separate=self.c1 > 0,
            **shared,
        )
        kinds = range(0 if self.edge_kernel is None else layout.n_kinds)
        edges = [
            make_potential(ends, size**2, c2, kernel=_kernel_for(self.edge_kernel, ends), **shared)
            for ends in (edge_rows(layout, rows, kind) for kind in kinds)
        ]
        start = LabelTable.of(np.full(size, bool(self.fit_start)), census.n_examples, c2)
        tables = LabelTable.of(census.transitions, census.n_edges, c2, layout.symmetric)
        return Blocks(nodes, start, tables, edges)

    def _warm(self, earlier: Fitted, reader: Any, labels: Labels, kinds: list[Any]) -> Blocks:
        grown = isinstance(reader, FeatureReader) and reader.vocabulary is not None
        if reader.names()[: earlier.reader.width if grown else None] != earlier.reader.names():
            raise DataError("warm_start needs features like those of the last fit; turn it off")
        blocks = earlier.aligned(labels, kinds)
        return blocks if reader.width == earlier.reader.width else blocks._replace(edges=[])

    def _scores(self, X: Any, apart: bool = False) -> tuple[ExampleLayout, Any]:
        self.check_fitted()
        fitted = self._fitted
        self._warn_if_bare(X, None, fitted)
        layout, features, _ = self._examples(X, fitted, apart)
        check_size(layout, len(fitted.labels), bool(fitted.blocks.edges), fitting=False)
        rows = fitted.reader.read(features, layout.ragged)
        scores = score(self._constrained(fitted), layout, rows)
        if (last := self.allowed_last(fitted.labels.values)) is not None:
            scores.unary[layout.ragged.lasts] += np.where(last, 0, -np.inf)
        return layout, scores

    def _infer(self, X: Any, y: Any) -> tuple[ExampleLayout, Any]:
        layout, scores = self._scores(X)
        ragged = layout.ragged
        codes = None if y is None else self._fitted.labels.encode(ragged.join(y), ragged.place)
        return layout, layout.infer(scores, codes, self.n_jobs)

    def _best(self, layout: ExampleLayout, query: Any) -> list[list[Any]]:
        scores, path = query.mode()
        query.check_possible(scores)
        return layout.ragged.split(self._fitted.labels.array.take(path).tolist())

    def _install(self, fitted: Fitted, report: FitReport) -> None:
        self._fitted, self.classes_ = fitted, fitted.labels.array.copy()
        self.objective_, self.fit_report_ = report.objective, report

    def _check_options(self) -> None:
        penalties = {"c1": self.c1, "c2": self.c2, "c2_transitions": self.c2_transitions or 0}
        for name, value in penalties.items():
            if not isinstance(value, Real) or not 0 <= value < np.inf:
                raise ModelError(f"{name} is {value!r}; it must be a number, zero or more")
        kernels = {"kernel": self.kernel, "edge_kernel": self.edge_kernel}
        for name, kernel in kernels.items():
            named = isinstance(kernel, str) and kernel in SCALED
            if not (named or isinstance(kernel, Kernel | None)):
                raise ModelError(
                    f"{name} is {kernel!r}; give a gmexp.kernels.Kernel, None, or one of "
                    f"{listing(SCALED)}, which scale themselves"
                )
        implicit = any(kernel is not None for kernel in kernels.values())
        if self.c1 and (implicit or self.label_kernel is not None):
            raise UnsupportedError("c1 needs explicit weights, so it must be 0 with any kernel")
        if self.n_inducing is not None:
            check_count(self.n_inducing, "n_inducing", 1)
            if not implicit:
                raise ModelError("n_inducing needs a kernel or an edge_kernel")


class NoWeightsError(UnsupportedError, AttributeError):
    """A kernel has no explicit weights. It is an AttributeError so that `hasattr` works."""


def _kernel_for(given: Kernel | str | None, rows: Any) -> Kernel | None:
    return scaled_kernel(given, rows) if isinstance(given, str) else deepcopy(given)


def _seen_transitions(layout: ExampleLayout, codes: np.ndarray, size: int) -> np.ndarray:
    """Return a mask of the transitions in the data, where an unknown label could be any."""
    seen = np.zeros((layout.n_kinds, size + 1, size + 1), bool)
    seen[layout.kinds, *codes[layout.edges.T]] = True
    return seen[:, :-1, :-1] | seen[:, -1:, :-1] | seen[:, :-1, -1:] | seen[:, -1:, -1:]
