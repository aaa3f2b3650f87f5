"""The mode of a discrete model by toulbar2's branch and bound, with a proof that it is best."""

from numbers import Real
from time import monotonic
from typing import Any

import numpy as np

from gmexp import ImpossibleEvidenceError, ModelError, UnsupportedError
from gmexp.plugin import Solution, TableEngine, switched

from ._costs import Costs
from ._process import borrowed_worker, solver_folder

ROUNDING = 1e-6  # nats that a proof may lose to rounding; more if every cost is over 1
COARSE = 2**16  # costs are rounded again if their ceiling is so many times the best total
FALLBACK_SWEEPS = 20


class Toulbar2(TableEngine):
    """Searches for at most `time_limit` seconds for each row, or with None until it has a proof."""

    method = "toulbar2"
    fits = ()
    mode_only = True
    time_limit: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise ModelError(f"time_limit is {limit!r}; it must be a positive number of seconds")
        solver_folder()

    def solve(self, evidence: np.ndarray) -> Solution:
        return _Search(self, evidence)


class _Search(Solution):
    """A mask such as -1e30 makes the rounding coarse. Nothing that costs more than the best
    assignment so far can matter, so the search is repeated with that cost as its ceiling."""

    def __init__(self, engine: Toulbar2, evidence: np.ndarray) -> None:
        deadline = monotonic() + (engine.time_limit or np.inf)
        self.states: np.ndarray | None = None
        self.cost = self.gap = np.inf
        self.n_nodes = 0
        costs = Costs(engine.cliques, engine.theta, evidence)
        tolerance = ROUNDING * max(costs.least_step(), 1)
        if costs.possible and evidence.min(initial=0) >= 0:
            self.states, self.gap = evidence.astype(np.int32), 0.0
        elif costs.possible:
            ceiling = costs.highest()
            while self._improve(costs, evidence, ceiling, deadline) and self.gap:
                if ceiling <= self.cost * (COARSE if self.gap <= tolerance else 4):
                    break
                ceiling = self.cost
        if not self.converged:
            self._fall_back(engine, costs, evidence)
        self.exact = self.converged = self.converged and (
            not self.possible or self.gap <= tolerance
        )

    def _improve(self, costs: Costs, evidence: np.ndarray, ceiling: float, deadline: float) -> bool:
        """Run one search. Return whether it ended, and with an assignment."""
        with borrowed_worker() as worker:
            problem, unit = costs.rounded(ceiling)
            outcome = worker.solve((*problem, evidence.tolist()), deadline)
        self.converged, self.n_nodes = outcome.finished, self.n_nodes + outcome.n_nodes
        if outcome.states is None:
            return False
        states = np.array(outcome.states, np.int32)
        parts = costs.of(states)
        if parts.sum() <= self.cost or outcome.finished:
            self.states, self.cost = states, float(parts.sum())
        if outcome.finished:
            self.gap = float((parts % unit).sum())
        else:
            self.gap = min(self.gap, max(self.cost - outcome.lower_bound * unit, 0))
        return outcome.finished

    def _fall_back(self, engine: Toulbar2, costs: Costs, evidence: np.ndarray) -> None:
        """Time ran out, so take belief propagation's assignment if it is the better one."""
        solution = switched(engine, "bp", {"max_iter": FALLBACK_SWEEPS}).run(evidence)
        try:
            states = solution.mode() if solution.possible else None
        except ImpossibleEvidenceError:
            states = None
        except UnsupportedError:
            if self.possible:
                return
            raise UnsupportedError(
                f"method='toulbar2' found no possible assignment in {engine.time_limit} s, "
                "and there may be none; raise time_limit"
            ) from None
        if states is not None and (cost := float(costs.of(states).sum())) < self.cost:
            lower_bound = self.cost - self.gap if self.possible else 0
            self.states, self.cost, self.gap = states, cost, max(cost - lower_bound, 0)
        self.converged = not self.possible  # which is then proved

    @property
    def possible(self) -> bool:
        return self.states is not None

    @property
    def diagnostics(self) -> dict[str, Any]:
        return {"duality_gap": self.gap, "n_nodes": self.n_nodes}

    def mode(self) -> np.ndarray:
        if self.states is None:
            raise ImpossibleEvidenceError("the evidence has probability zero")
        return self.states.copy()
