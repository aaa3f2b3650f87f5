"""Belief propagation, plain and tree-reweighted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_stopping
from gmexp._base.errors import UnsupportedError
from gmexp._base.segments import over_segments
from gmexp._base.types import Codes, Floats
from gmexp._core.tables.approximate.factor_tables import FactorTables
from gmexp._core.tables.approximate.pair_sweep import fast_sweeper
from gmexp._core.tables.approximate.propagation import Propagation, uniform_messages
from gmexp.inference.engine import Engine, check_damping
from gmexp.inference.gaussian.propagation import GaussianBP
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.forests import Weighting, reweighted, unweighted
from gmexp.structure.reduced import Reduced

from .anderson import Anderson
from .approximate import Approximation, Outcome, Problem, iterate
from .engine import TableEngine

KEPT_MESSAGES = 2**24  # entries that one engine keeps for the next run to start from
DEEPEST_MASK = -1e290  # one that does not overflow into a zero when it is divided by a weight


class BeliefPropagation(TableEngine):
    """Sum-product and max-product on the factor graph, with the Bethe estimate of `g`.

    Every run starts afresh: there may be several fixed points, and `g` must depend on `theta` only.
    """

    method = "bp"
    variants: ClassVar[tuple[type[Engine], ...]] = (GaussianBP,)
    fits = ("undirected",)
    solves_lazily = True
    max_iter: int = 1000
    tol: float = 1e-8
    damping: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_stopping(self.tol, self.max_iter)
        check_damping(0 if self.damping is None else self.damping)

    def solve(self, evidence: Codes) -> Approximation:
        return _Beliefs(self, evidence)


class TreeReweighted(BeliefPropagation):
    """An upper bound on `g` of a pairwise model, and a mode with its duality gap.

    The optimum is unique, so `at` starts each run from this engine's run on the same evidence.
    """

    method = "trw"
    variants = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.starts: dict[bytes, Floats] = {}
        self.ends: dict[bytes, Floats] | None = None  # only an engine made by `at` keeps them

    def at(self, theta: Floats) -> Self:
        other = replace(self, theta=theta)
        other.starts, other.ends = dict(self.ends or self.starts), {}
        return other

    def solve(self, evidence: Codes) -> Approximation:
        arity = self.cliques.plan(_widest)
        if arity > 2:
            raise UnsupportedError(
                f"method='trw' needs a pairwise model, and this has a clique of {arity} variables; "
                "for an upper bound, try method='mini_bucket'"
            )
        solution, ends = _Reweighted(self, evidence), self.ends
        if ends is not None and solution.possible:
            ends[evidence.tobytes()] = np.asarray(solution.state.messages)
            # All or none, so that what is kept does not depend on which thread came first.
            if len(ends) * self.cliques.plan(_message_room) > KEPT_MESSAGES:
                self.ends = None
        return solution


def _widest(cliques: CliqueTable) -> int:
    several = (cliques.cards[cliques.members] > 1).astype(np.int32)
    return int(over_segments(np.add, several, cliques.starts).max(initial=0))


def _message_room(cliques: CliqueTable) -> int:
    return int(cliques.cards[cliques.members].sum())


def sum_product(
    problem: Problem,
    max_iter: int,
    tol: float,
    damping: float | None,
    weigh: Callable[[Reduced], Weighting] = unweighted,
    messages: Floats | None = None,
) -> tuple[Propagation, Outcome]:
    """From uniform messages, or from these, which are changed in place."""
    tables = _tables(problem, problem.graph.plan(weigh), False)
    messages = uniform_messages(problem.graph) if messages is None else messages
    state = Propagation(tables, messages)

    def hasten(sweep: Callable[[float], float]) -> Callable[[float], float]:
        """Only with weights is there one fixed point, which any way of reaching will do."""
        worth_it = weigh is reweighted and len(messages) <= KEPT_MESSAGES // 8
        return Anderson(sweep, messages) if worth_it else sweep

    def solve_forest(_: float) -> float:
        """One undamped sweep reaches the fixed point."""
        state.sweep(0)
        return 0

    if problem.graph.forest:
        outcome = iterate(solve_forest, max_iter, tol, 0)
    elif state.possible and (fast := fast_sweeper(tables, messages)):
        outcome = iterate(hasten(fast.sweep), max_iter, tol, damping)
        fast.finish()
    else:
        state.settle()  # the first sweep's change is measured from these beliefs
        outcome = iterate(hasten(state.sweep), max_iter, tol, damping)
    state.settle()
    return state, outcome


def max_product(
    problem: Problem, max_iter: int, tol: float, damping: float | None
) -> tuple[Codes | None, bool]:
    """The best assignment met on the way, if any has mass; and whether the messages settled."""
    best = _Best(problem, chains=False)

    def sweep(damping: float) -> float:
        change = best.state.sweep(damping)
        best.look()
        return change

    if problem.graph.forest:
        sweep(0)
    converged = problem.graph.forest or iterate(sweep, max_iter, tol, damping).converged
    return best.found(), converged


def _tables(problem: Problem, weighting: Weighting, maximum: bool) -> FactorTables:
    numbers, firsts, weights, _ = weighting
    return FactorTables(problem.graph, problem.logs, numbers, firsts, weights, maximum)


class _Best:
    """The best of the assignments that max-product passes on its way."""

    def __init__(self, problem: Problem, chains: bool) -> None:
        tables = _tables(problem, unweighted(problem.graph), True)
        self.problem, self.state = (
            problem,
            Propagation(tables, uniform_messages(problem.graph), chains),
        )
        self.states: Codes | None = None
        self.score = -np.inf

    def look(self) -> None:
        states = self.state.decode()
        score = self.problem.score(states)
        if score >= self.score:
            self.states, self.score = states, score

    def found(self) -> Codes | None:
        if self.states is None:
            self.look()
        return self.problem.best_near([self.states])


class _Beliefs(Approximation):
    """Sum-product runs when it is first needed, which the mode alone never does."""

    engine: BeliefPropagation
    search: Outcome | None = None  # of TRW's for the mode, reported if nothing else has run

    @cached_property
    def outcome(self) -> Outcome:
        self.state, outcome = self.propagate()
        self.refuted = not self.state.possible
        return outcome

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.outcome.converged

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.graph.forest and self.converged

    def propagate(self) -> tuple[Propagation, Outcome]:
        engine = self.engine
        return sum_product(self.problem, engine.max_iter, engine.tol, engine.damping)

    @cached_property
    def state(self) -> Propagation:
        """Found again, if it made room for max-product."""
        self.outcome  # noqa: B018  (its first run leaves the state)
        return vars(self).get("state") or self.propagate()[0]

    def make_room(self) -> None:
        if self.graph.places[-1] > KEPT_MESSAGES and "state" in vars(self):
            with self.lock:
                self.log_partition  # noqa: B018  (kept)
                vars(self).pop("state", None)

    @property
    def possible(self) -> bool:
        self.outcome  # noqa: B018  (which may refute it)
        return not self.refuted

    @cached_property
    def log_partition(self) -> float:
        with self.lock:
            return self.problem.offset + self.measure() if self.possible else -np.inf

    def measure(self) -> float:
        return self.state.bethe()

    @property
    def diagnostics(self) -> dict[str, Any]:
        _, n_iter, residual, damping = vars(self).get("outcome") or self.search or self.outcome
        return {"n_iter": n_iter, "residual": residual, "damping": damping}

    def beliefs(self, size: int) -> Floats:
        beliefs = np.zeros(size)
        with self.lock:
            self.state.believe(beliefs)
        return beliefs

    def joint_belief(self, variables: list[int]) -> Floats:
        with self.lock:
            return self.within_factor(variables, self.state.believe_factor)

    def best_states(self) -> Codes | None:
        self.make_room()
        engine = self.engine
        states, converged = max_product(self.problem, engine.max_iter, engine.tol, engine.damping)
        self.settled(converged)
        return states


class _Reweighted(_Beliefs):
    """The bound is the value of the dual, so it holds whether or not the messages have settled."""

    engine: TreeReweighted
    bound = "upper"

    def __init__(self, engine: TreeReweighted, evidence: Codes) -> None:
        super().__init__(engine, evidence)
        logs = self.problem.logs
        if self.problem.masked:  # raising an entry keeps the bound
            np.maximum(logs, DEEPEST_MASK, out=logs, where=logs > -np.inf)

    def propagate(self) -> tuple[Propagation, Outcome]:
        engine = self.engine
        start = engine.starts.get(self.problem.evidence.tobytes())
        if start is not None:  # a zero of the last tables may be none of these
            start = np.where(start > -np.inf, start, 0)
        stopping = engine.max_iter, engine.tol, engine.damping
        return sum_product(self.problem, *stopping, reweighted, start)

    def measure(self) -> float:
        forests = self.graph.plan(reweighted).forests or [np.zeros(0, np.int32)]
        return float(np.mean([self.state.over_forest(forest) for forest in forests]))

    @property
    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics | {"duality_gap": self.labelling[1]}

    def best_states(self) -> Codes | None:
        return self.labelling[0]

    @cached_property
    def labelling(self) -> tuple[Codes | None, float]:
        """The best assignment found, and the most by which any other can beat its score."""
        if self.graph.forest:
            return super().best_states(), 0.0
        self.make_room()
        engine, best = self.engine, _Best(self.problem, chains=True)

        def sweep(_: float) -> float:
            before = best.state.ceiling
            best.state.sweep(0)
            best.look()
            if not best.state.possible:
                return 0
            ceiling = best.state.ceiling
            return min(before - ceiling, ceiling - best.score) / self.graph.n

        # The bound stalls long before the labelling does, so a loose `tol` must not end the search.
        self.search = iterate(sweep, engine.max_iter, min(engine.tol, TreeReweighted.tol), 0)
        self.settled(self.search.residual <= engine.tol)
        states = best.found()
        if states is None:
            return None, np.inf
        return states, max(best.state.ceiling - self.problem.score(states), 0.0)
