"""The ways to learn a graph from data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
from numpy.typing import ArrayLike

from gmexp._base import registry
from gmexp._base.errors import DataError, ModelError, UnsupportedError, listing, warn
from gmexp._base.memory import check_memory
from gmexp._base.threads import serial_blas
from gmexp._base.types import Label, Seed
from gmexp._core.search.score import Score
from gmexp.data.frames import Data
from gmexp.learning.search.columns import Columns, screen
from gmexp.learning.search.constraints import Constraints, Edge, check_acyclic, read_edges
from gmexp.learning.search.directions import mark_undecided
from gmexp.learning.search.missing import structural_em
from gmexp.learning.search.mixed import with_labels_first
from gmexp.learning.search.scores import Criterion, FunctionScore
from gmexp.learning.search.search import Effort, best_dag
from gmexp.learning.search.sources import Source
from gmexp.learning.search.undirected import OPTIONS, Undirected, both_ways
from gmexp.optimize.report import FitReport

from ._api import compile


def learn_structure(
    data: Data,
    family: str,
    *,
    score: str = "bic",
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    tiers: Sequence[Iterable[Label]] | None = None,
    max_parents: int | None = None,
    seed: Seed = 0,
    n_jobs: int | None = None,
    **options: Any,
) -> Any:
    """Return the fitted model, of this family, whose graph scores best on the data.

    data: a DataFrame of pandas or Dask, or a dict of columns; cells may be missing. Each column is
        a node, apart from identifiers and constant or duplicate numbers, which a warning names.
    family: "discrete_dag", "gaussian_dag", "mixed_dag", "discrete_mrf", "gaussian_mrf", or a
        plugin's.
    score: "bic", "aic", "bdeu" for labels, or "bge" for numbers.
    required, forbidden: edges, as (parent, child) pairs.
    tiers: lists of columns, earliest first. No edge goes to an earlier tier.
    max_parents: the most parents of a node.
    seed, n_jobs: without a `time_limit`, a seed gives the same graph on any number of threads.

    The `options` are:

    method: "search", or "chow_liu" for the best tree.
    penalty: multiplies that of BIC or AIC. Use 2 or more with hundreds of columns.
    ess: the equivalent sample size of BDeu or BGe.
    start: a graph, or edges, to search from. A graph's nodes may declare `states` or `bins`.
    sample_weight: (rows,) how many times each row counts, or the name of a column that says.
    lags, by: with `lags=k`, the data is sequences, as a chain's `fit` takes them, and the model is
        a chain whose edges may come from up to k steps earlier.
    prior: for the final fit of the parameters.
    restarts: of the search; by default 3 for each node, and at least 200.
    time_limit: seconds, after which it warns and returns the best graph so far.
    progress: whether a long search shows a bar.

    In `model.graph`, an edge whose direction the data and the constraints do not decide has
    `undecided=True`. The `objective` of `model.search_report_` is minus the graph's score.

    An undirected family is learnt by a lasso, and its pairs have no order. Of the options above it
    takes `sample_weight`, `time_limit`, `progress` and a `start` without edges. It also takes:

    alpha: the L1 penalty, on the scale of a correlation; `penalty` means the same. By default EBIC
        chooses it, and drops the weakest edges. `model.alpha_` has the one that was used.
    gamma: EBIC's, 0.5 by default. More gives fewer edges, and 0 gives BIC.
    refit: whether the parameters are fitted again without the penalty; by default, only if EBIC
        chose it.
    """
    known = score, required, forbidden, tiers, max_parents
    task = Task.read(data, family, *known, **options)
    if task.undirected:
        how = task.columns, task.constraints, task.effort, seed, n_jobs
        found = task.undirected.search(task.family, *how)
        _warn_if_stopped(found.report)
        return found.model(task.family, family, task.nodes)
    edges, report = task.search(task.columns, seed)
    _warn_if_stopped(report)
    source = task.source
    graph = source.graph(task.nodes, edges, task.columns)
    mark_undecided(graph, task.constraints, task.columns)
    model = compile(graph, family).fit(
        source.data, prior=task.prior, seed=seed, n_jobs=n_jobs, **source.options
    )
    model.search_report_ = report
    return model


def _warn_if_stopped(report: FitReport) -> None:
    if not report.converged:
        warn(f"the search stopped early, as {report.reason}; this is its best graph so far")


def learnable(family: str) -> Any:
    """The family of this name, which must be a joint one."""
    found = registry.find(registry.FAMILIES, family)()
    if found.estimators:
        raise UnsupportedError(
            f"{family} has no graph to learn; use a joint family, such as mixed_dag"
        )
    return found


@dataclass(frozen=True)
class Task:
    """A user's arguments, checked and read. `nodes` is the model's graph without its edges."""

    family: Any
    nodes: nx.Graph
    columns: Columns
    criterion: Criterion
    constraints: Constraints
    effort: Effort
    start: list[Edge]
    prior: Any
    source: Any  # a `Source`, which a search does not need
    lags: frozenset[Label]  # the nodes that are earlier steps
    undirected: Undirected | None  # the options of a lasso, if the family is learnt by one

    @classmethod
    def read(
        cls,
        data: Data,
        family: str,
        score: str,
        required: Any,
        forbidden: Any,
        tiers: Any,
        max_parents: int | None,
        *,
        method: str = "search",
        penalty: float | None = None,
        ess: float = 1.0,
        start: Any = None,
        sample_weight: ArrayLike | None = None,
        lags: int = 0,
        by: Label | None = None,
        prior: Any = None,
        restarts: int | None = None,
        time_limit: float | None = None,
        progress: bool = True,
        **lasso: Any,
    ) -> "Task":
        effort, own = Effort.checked(restarts, time_limit, progress), learnable(family)
        if unknown := [name for name in lasso if own.directed is not False or name not in OPTIONS]:
            raise ModelError(f"learn_structure has no option {listing(unknown)} for {family}")
        undirected = None
        if own.directed is False:
            undirected = Undirected.checked(
                score, penalty, start, lasso, tiers=tiers, max_parents=max_parents, ess=ess,
                method=method, restarts=restarts, prior=prior, lags=lags,
            )  # fmt: skip
            score, penalty = "bic", None
        penalty = float(method != "chow_liu") if penalty is None else penalty
        criterion = Criterion(score, penalty, ess)
        source = Source.read(data, sample_weight, lags, by)
        frame, names = source.frame, source.frame.columns
        known = source.with_lags(names)
        check_memory(4 * len(known) ** 2, f"a search over {len(known):,} columns", "use fewer")
        if undirected:
            constraints = both_ways(known, required, forbidden)
        else:
            constraints = Constraints.checked(known, required, forbidden, tiers, max_parents)
        first = read_edges(start, "start", known)
        check_acyclic(nx.DiGraph(first), "the edges of start")
        nodes = nx.empty_graph(names, nx.Graph if undirected else nx.DiGraph)
        for v in names.keys() & (start if isinstance(start, nx.Graph) else ()):
            given = start.nodes[v]
            nodes.add_node(v, **{k: given[k] for k in ("states", "bins") if k in given})
        about = compile(nodes, family).describe()
        real = {v for v, kind in about.columns.items() if kind == "real"}
        columns = Columns.read(frame, nodes, real - frame.of_labels(about.undecided))
        if columns.weight < columns.n_rows / 10:
            warn(
                f"the weights of {columns.n_rows:,} rows sum to {columns.weight:.3g}, which a "
                "score takes for the number of rows; if they are shares, scale them to a mean of 1",
                UserWarning,
            )
        needed = {v if v in names else v[0] for edge in constraints.required for v in edge}  # type: ignore[index]
        nodes.remove_nodes_from(screen(columns, needed))
        if not nodes:
            raise DataError("no column is left to learn a graph from")
        columns, constraints = source.lagged(columns.keeping(nodes), constraints)
        nodes.add_nodes_from(columns.names)
        constraints = constraints.for_method(method, len(nodes))
        if own.labels_first:
            constraints = with_labels_first(constraints, columns)
        past = frozenset(nodes.nodes - names.keys())
        return cls(
            own,
            nodes,
            columns,
            criterion,
            constraints,
            effort,
            first,
            prior,
            source,
            past,
            undirected,
        )

    def search(self, columns: Columns, seed: Seed) -> tuple[list[Edge], FitReport]:
        """The best edges for these rows, which may be a resample of the task's own."""
        if self.undirected:
            found = self.undirected.search(
                self.family, columns, self.constraints, self.effort, seed
            )
            return found.edges, found.report
        given = columns, self.criterion, self.effort, seed, self.start
        if columns.incomplete:
            edges, report = structural_em(self._search_complete, self.family, *given)
        else:
            edges, report = self._search_complete(*given)
        return [(u, v) for u, v in edges if v not in self.lags], report

    def _search_complete(
        self,
        columns: Columns,
        criterion: Criterion,
        effort: Effort,
        seed: Seed,
        start: Sequence[Edge],
    ) -> tuple[list[Edge], FitReport]:
        score = self.family.local_score(columns, criterion)
        score = score if isinstance(score, Score) else FunctionScore(columns.names, score)
        with serial_blas():
            return best_dag(score, columns.names, self.constraints, effort, seed, start)
