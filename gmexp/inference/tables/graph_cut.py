"""The mode of a pairwise model by minimum cuts: exact for two states, and by moves for more."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.checks import check_count
from gmexp._base.errors import UnsupportedError
from gmexp._base.memory import check_memory
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.cuts.expansion import Expansion
from gmexp.inference.engine import Solution

from .approximate import MASKED, Approximation
from .engine import TableEngine

# The share of its entries by which a table may miss. Moves claim no optimum, so float32 will do.
BINARY_SLACK, METRIC_SLACK = 1e-13, 1e-6
MAX_ITER = 100


class Pairwise(NamedTuple):
    """Log-potentials, laid out as `Expansion` takes them."""

    fields: Floats
    starts: Offsets
    pairs: Codes
    tables: Floats
    offsets: Offsets


class Cut(Solution):
    """The labelling that cuts find. `name` says which edge one of the pairs is.

    Moves need a start that has mass. `mend` finds one near a start that has none, or gives None;
    without it, such a start must prove that nothing has mass.
    """

    method = "graph_cut"

    def __init__(
        self,
        model: Pairwise,
        name: Callable[[int], str],
        max_iter: int = MAX_ITER,
        mend: Callable[[Codes], Codes | None] | None = None,
    ) -> None:
        check_count(max_iter, "max_iter", 1)
        n, n_labels = len(model.starts) - 1, int(np.diff(model.starts).max(initial=1))
        check_memory(6 * n + 5 * len(model.pairs), "the flow network", "use a smaller model")
        moves, binary = Expansion(*model), n_labels <= 2
        if fault := moves.first_irregular(BINARY_SLACK if binary else METRIC_SLACK):
            raise _refusal(name(fault[0]), binary, *fault[1:])
        self.exact, self.n_cuts = binary or not len(model.pairs), 0
        if binary:
            self.states, self.n_cuts = np.zeros(n, np.int32), 1
            moves.expand(self.states, 1, always=True)
        else:
            self.states = moves.best_alone()
        self.score = moves.score(self.states)
        if self.exact:
            return
        if self.score < MASKED and mend and (mended := mend(self.states)) is not None:
            self.states, self.score = mended, moves.score(mended)
        if self.possible:
            self._descend(moves, n_labels, max_iter)

    def _descend(self, moves: Expansion, n_labels: int, max_iter: int) -> None:
        """Expand each label in turn, until none can gain. The last to gain cannot gain again."""
        untried = n_labels
        while untried and self.n_cuts < max_iter * n_labels:
            gained = moves.expand(self.states, self.n_cuts % n_labels)
            untried = n_labels - 1 if gained else untried - 1
            self.n_cuts += 1
        self.converged, self.score = not untried, moves.score(self.states)

    @property
    def possible(self) -> bool:
        return self.score > -np.inf

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {"log_score": self.score, "n_cuts": self.n_cuts}

    def mode(self) -> Codes:
        return self.states.copy()


class GraphCut(TableEngine):
    """The mode of a submodular binary model, or a local one of a metric by expansion moves."""

    method = Cut.method
    fits = ()
    mode_only = True
    pairwise_solution = Cut
    max_iter: int = MAX_ITER

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.max_iter, "max_iter", 1)

    def solve(self, evidence: Codes) -> Solution:
        return _OnFactors(self, evidence)


class _OnFactors(Approximation):
    """A `Cut` of the factors that the evidence leaves."""

    def __init__(self, engine: GraphCut, evidence: Codes) -> None:
        super().__init__(engine, evidence)
        graph, logs = self.graph, self.problem.logs
        if graph.widest > 2:
            raise UnsupportedError(
                f"method='graph_cut' needs a pairwise model, and the clique "
                f"{self._name(int(np.diff(graph.starts).argmax()))} has {graph.widest} unobserved "
                "variables; try method='mini_bucket'"
            )
        pairs = np.asarray(graph.members).reshape(-1, 2)
        offsets = np.asarray(graph.bounds)[graph.ties]
        model = Pairwise(logs, np.asarray(graph.state_starts), pairs, logs, offsets)
        cut = Cut(model, lambda f: f"the edge {self._name(f)}", engine.max_iter, self._mend)
        self.cut, self.exact, self.converged = cut, cut.exact, cut.converged
        self.score = cut.score + float(logs[-1]) + self.problem.offset

    def _name(self, factor: int) -> str:
        scope = [self.graph.variables[v] for v in self.graph.scope(factor)]
        return repr(tuple(self.engine.cliques.name_of(v) for v in scope))

    def _mend(self, states: Codes) -> Codes | None:
        if not self.problem.hard.any():  # each variable is at its best
            return None
        mended = self.problem.consistent(self.problem.point_mass(states))
        if mended is None and not self.problem.refuted:
            raise self.no_assignment()
        return mended

    @property
    def possible(self) -> bool:
        return self.score > -np.inf

    @property
    def diagnostics(self) -> dict[str, Any]:
        return self.cut.diagnostics | {"log_score": self.score}

    def beliefs(self, size: int) -> Floats:
        raise self.lacks("marginals, only the mode")

    def joint_belief(self, variables: list[int]) -> Floats:
        return self.beliefs(0)

    def best_states(self) -> Codes:
        return self.cut.states


def _refusal(edge: str, binary: bool, label: int, a: int, b: int) -> UnsupportedError:
    return UnsupportedError(
        f"method='graph_cut' needs {'submodular tables' if binary else 'metrics'}, and the "
        f"log-potentials t of {edge} have t[{label}, {label}] + t[{a}, {b}] < "
        f"t[{a}, {label}] + t[{label}, {b}]; try method='trw'"
    )
