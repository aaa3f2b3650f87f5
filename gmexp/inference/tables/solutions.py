"""Exact answers for one row of evidence: from one tree for all, or from one for each question."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.checks import seed_bits
from gmexp._base.errors import TooLargeError
from gmexp._base.types import Codes, Floats, Seed
from gmexp._core.tables import decoding
from gmexp.inference.engine import Solution
from gmexp.structure.buckets import known_tree, shared_tree

from .pruning import COMPILE_COST, PLAN_COST, Part
from .schedule import BUCKET_COST, Schedule, cost_given

if TYPE_CHECKING:
    from .exact import Exact

SEARCH_COST = 2e7  # table entries spent on parts before a tree for the whole model is sought
CHEAP = 2**23  # entries of a whole pass beside which a separate check of the evidence is felt


class WholeSolution(Solution):
    """One pass over the whole tree gives the log-partition and every marginal."""

    exact = True

    def __init__(self, engine: "Exact", evidence: Codes) -> None:
        self.engine, self.evidence = engine, np.ascontiguousarray(evidence)[:, None]
        self._whole: tuple[float, Floats] | None = None

    @cached_property
    def schedule(self) -> Schedule:
        return self.engine.schedule(self.evidence[:, 0])

    def propagate(self) -> tuple[float, Floats]:
        """The log-partition and all the marginals, computed once."""
        if self._whole is None:
            starts = self.engine.cliques.state_starts
            log_mass, marginals = np.empty(1), np.zeros((starts[-1], 1))
            with self.engine.workspace(self.schedule) as space:
                space.sum_product(self.evidence, 1, log_mass, starts, marginals)
            self._whole = float(log_mass[0]), marginals[:, 0]
        return self._whole

    @property
    def log_partition(self) -> float:
        return self.propagate()[0]

    @property
    def diagnostics(self) -> dict[str, Any]:
        return _measured(self.schedule)

    def marginals(self) -> Floats:
        return self.propagate()[1]

    def statistics(self) -> Floats:
        statistics = np.zeros(self.engine.cliques.size)
        self.engine.clamped(self.evidence[:, 0], statistics)
        return statistics

    def joint(self, variables: Sequence[int]) -> Floats:
        return self.engine.joint(self.evidence[:, 0], variables)

    def mode(self) -> Codes:
        states = np.empty_like(self.evidence)
        try:
            schedule = self.schedule
        except TooLargeError as error:
            advice = 'for an exact mode, name the variables that matter, or try "toulbar2"'
            raise TooLargeError(f"{error}; {advice}") from None
        with self.engine.workspace(schedule) as space:
            decoding.max_product(space, self.evidence, 1, np.empty(1), states)
        return states[:, 0]

    def sample(self, n: int, seed: Seed) -> Codes:
        states = np.zeros((len(self.evidence), n), np.int32)
        with self.engine.workspace(self.schedule) as space:
            decoding.sample(space, self.evidence, seed_bits(seed), states)
        return states


class PrunedSolution(WholeSolution):
    """Each question runs on the part that it needs, until the parts cost more than the whole.

    So asking for every marginal, one at a time, costs a few passes over the whole at most.
    """

    def __init__(self, engine: "Exact", evidence: Codes) -> None:
        super().__init__(engine, evidence)
        self._observed, self._spent = evidence >= 0, 0.0
        self._found: dict[int, Floats] = {}
        self._largest: Schedule | None = None
        self._asked: set[int] = set()

    @cached_property
    def possible(self) -> bool:
        # Whoever asked for all marginals last time will again, and that pass is a check too.
        engine = self.engine
        tree, engine.gave_all = known_tree(engine.cliques) if engine.gave_all else None, False
        if tree and tree.work < CHEAP and tree.memory <= engine.memory_limit:
            return self.propagate()[0] > -np.inf
        part = engine.relevance.for_support(self._observed)
        if part.is_surely_possible(self.evidence[:, 0]):
            return True
        if tree and self._whole_cost < 200 * part.planning:
            return self.propagate()[0] > -np.inf
        return (self._run(part) if self._prefers(part) else self.propagate()[0]) > -np.inf

    @cached_property
    def log_partition(self) -> float:
        if not len((part := self.engine.relevance.for_mass(self._observed)).variables):
            return 0.0
        return self._run(part) if self._prefers(part) else self.propagate()[0]

    @property
    def diagnostics(self) -> dict[str, Any]:
        """Those of the whole tree; or if that is too large, of the largest one used so far."""
        with suppress(TooLargeError):
            return _measured(self.schedule)
        if self._largest is None:
            return {"entries": 0, "width": 0, "memory": 0}
        return _measured(self._largest)

    def marginal(self, variable: int) -> Floats:
        """One variable's probabilities, (states,)."""
        starts = self.engine.cliques.state_starts
        self._asked.add(variable)
        if 2 * len(self._asked) > len(self._observed):
            self.engine.gave_all = True
        if self._whole is None and variable not in self._found:
            part = self.engine.relevance.for_targets(self._observed, [variable])
            if self._prefers(part):  # whoever asks twice may ask for the rest too
                self._run(part, part.variables.tolist() if self._found else [variable])
        if (found := self._found.get(variable)) is None:
            return self.propagate()[1][starts[variable] : starts[variable + 1]]
        return found

    def marginals(self) -> Floats:
        cliques, n = self.engine.cliques, len(self._observed)
        self.engine.gave_all, targets = True, []
        if self._whole is None:
            tree = cliques.plan(shared_tree)
            worth_trying = 20 * n * (PLAN_COST + 40 * len(cliques.members))
            is_cheap = tree and tree.work < worth_trying and tree.memory <= self.engine.memory_limit
            if not is_cheap and self._whole_cost > worth_trying:
                targets = self._cover(self._whole_cost / 4)
        if not targets:
            return self.propagate()[1]
        for target in targets:
            part = self.engine.relevance.for_targets(self._observed, [target])
            self._run(part, part.variables.tolist())
        return np.concatenate([self._found[variable] for variable in range(n)])

    @property
    def prefers_joints(self) -> bool:
        """Whether one clique's marginal is cheaper from `joint` than from `statistics`."""
        return self._whole is None and self._affords(COMPILE_COST)

    def joint(self, variables: Sequence[int]) -> Floats:
        self._spent += COMPILE_COST
        engine, kept = self.engine.pruned(self.evidence[:, 0], variables)
        return engine.joint(self.evidence[kept, 0], kept.searchsorted(variables).tolist())

    def _cover(self, budget: float) -> list[int]:
        """Targets whose parts hold every variable; none if one is too large, or all too costly."""
        covered, targets = np.zeros(len(self._observed), bool), []
        uses = np.bincount(self.engine.cliques.members, minlength=len(covered))
        for target in uses.argsort(kind="stable").tolist():  # a leaf's part holds its ancestors
            if not covered[target]:
                part = self.engine.relevance.for_targets(self._observed, [target])
                budget -= part.cost
                if not (part.fits(self.engine.memory_limit) and budget >= 0):
                    return []
                covered[part.variables] = True
                targets.append(target)
        return targets

    def _prefers(self, part: Part) -> bool:
        """Whether to run this part, and not the whole tree."""
        if self._whole is not None:
            return False
        if not self._affords(part.planning) or not self._affords(part.cost):
            return False
        return part.fits(self.engine.memory_limit) or self._whole_cost == np.inf

    def _affords(self, cost: float) -> bool:
        total, cliques = self._spent + cost, self.engine.cliques
        if total <= 2 * BUCKET_COST * len(cliques.cards) + 4 * PLAN_COST:
            return True
        return (total <= SEARCH_COST and not known_tree(cliques)) or total <= self._whole_cost

    @cached_property
    def _whole_cost(self) -> float:
        return 2 * cost_given(self.engine.cliques, self._observed, self.engine.memory_limit)

    def _run(self, part: Part, wanted: Sequence[int] = ()) -> float:
        """The part's log-partition. The marginals of the `wanted` are kept."""
        engine, starts = self.engine, self.engine.cliques.state_starts
        schedule, log_mass = part.schedule(engine.memory_limit), np.empty(1)
        places = marginals = None
        if wanted:
            places, marginals = np.empty(len(self._observed), np.int64), np.zeros((starts[-1], 1))
            places.fill(-1)
            for variable in wanted:
                places[variable] = starts[variable]
        with engine.workspace(schedule, part=part) as space:
            space.sum_product(self.evidence, 1, log_mass, places, marginals)
        for variable in wanted:
            assert marginals is not None
            found = marginals[starts[variable] : starts[variable + 1], 0].copy()
            self._found.setdefault(variable, found)
        self._spent += part.cost * (3 if len(wanted) > 1 else 1)  # the way down is the longer
        if self._largest is None or schedule.memory > self._largest.memory:
            self._largest = schedule
        return float(log_mass[0])


def _measured(schedule: Schedule) -> dict[str, Any]:
    tree = schedule.tree
    return {"entries": tree.entries, "width": tree.width, "memory": schedule.memory}
