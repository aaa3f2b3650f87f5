"""The part of a directed model that one question needs, and a junction tree for it alone.

A table counts as conditional only if its rows are seen to sum to 1. So soft evidence, densities,
an intervention or a `theta` set by hand need no care from the caller.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.segments import starts_of
from gmexp._base.types import Codes, Floats, Offsets
from gmexp._core.tables.relevance import Pruner, Role, finds_witness, survey
from gmexp.data.rows import Rows
from gmexp.structure.buckets import BucketTree, tree_for_once
from gmexp.structure.cliques import CliqueTable
from gmexp.structure.ordering import Scopes

from .schedule import BUCKET_COST, Schedule, too_large

PLAN_COST = 60_000  # of pruning and planning, in table entries
MEMBER_COST = 400  # and more for each member of a scope that is kept
COMPILE_COST = 1e6  # of making a part a model of its own
PATIENCE = 3_000  # steps in the search for a possible assignment, besides a few for each member
KEPT = 8  # parts whose cliques, with their trees, a model keeps for batches


class Relevance:
    """What is known of each table at one `theta`. Threads may share it."""

    def __init__(self, cliques: CliqueTable, tables: Any) -> None:
        """`tables` are as a `Propagator` loads them."""
        self.cliques, self.tables = cliques, tables
        self.peaks, self.headed, self.all_ones, self.has_zero = survey(
            cliques, tables[1][:, 0], tables[2][:, 0]
        )
        self.positive = 1 - self.has_zero

    @cached_property
    def is_directed(self) -> bool:
        """Whether most variables have a conditional table, which makes pruning worth trying."""
        heads = self.cliques.members[self.cliques.starts[1:][self.headed > 0] - 1]
        n_heads, n_used = (np.count_nonzero(np.bincount(v)) for v in (heads, self.cliques.members))
        return bool(2 * n_heads > n_used)

    def for_targets(self, roles: np.ndarray, targets: Iterable[int], check: bool = False) -> "Part":
        """The part that gives the joint marginal of `targets`, and of any other variables in it.

        `roles` has each variable's `Role`, or is a mask of the observed. With `check`, the part
        has no mass if the evidence is impossible; without, the caller knows that it is not.
        """
        return self._part(roles, targets, self.all_ones, self.has_zero if check else None, True)

    def for_mass(self, roles: np.ndarray, targets: Iterable[int] = ()) -> "Part":
        """The part that has the whole model's log-partition, and these variables."""
        return self._part(roles, targets, self.all_ones, None, False)

    def for_support(self, roles: np.ndarray) -> "Part":
        """A part that has no mass just if the evidence is impossible. Without zeros it is empty."""
        return self._part(roles, (), self.positive, self.has_zero, True)

    def _part(self, roles: np.ndarray, *question: Any) -> "Part":
        found = self._pruner.prune(roles.view(np.uint8), *question)
        return Part(self, roles, *found[:2], Scopes(*found[2:]))

    @cached_property
    def _pruner(self) -> Pruner:
        cliques = self.cliques
        return Pruner(cliques.cards, cliques.starts, cliques.members, self.headed)


@dataclass
class Part:
    """Some of a model's `variables` and `cliques`, in order. `scopes` numbers them from 0."""

    whole: Relevance
    roles: np.ndarray
    variables: Codes
    cliques: Offsets
    scopes: Scopes

    @property
    def planning(self) -> float:
        """What finding its tree costs, in table entries."""
        return PLAN_COST + MEMBER_COST * len(self.scopes.members)

    @cached_property
    def tree(self) -> BucketTree | None:
        """It names variables as the whole model does, so it takes that model's evidence."""
        tree = tree_for_once(self.scopes, self.roles[self.variables] == int(Role.OBSERVED))
        if tree is not None:
            tree.variables = self.variables[tree.variables]
        return tree

    @property
    def cost(self) -> float:
        """That of planning and of one pass."""
        if self.tree is None:
            return np.inf
        return self.planning + self.tree.work + BUCKET_COST * len(self.variables)

    def fits(self, memory_limit: float) -> bool:
        return self.tree is not None and self.tree.memory <= memory_limit

    def schedule(self, memory_limit: float) -> Schedule:
        tree = self.tree
        schedule = None if tree is None else Schedule(tree, tree.room, tree.spare_room)
        if schedule is None or schedule.memory > memory_limit:
            raise too_large(schedule, memory_limit)
        return schedule

    @property
    def tables(self) -> Any:
        """What a `Propagator` loads: the whole model's tables, in place."""
        offsets, logs, scaled, _, scalable = self.whole.tables
        log_scale = np.add.reduce(self.whole.peaks[self.cliques], keepdims=True)
        return offsets[self.cliques], logs, scaled, log_scale, scalable

    def is_surely_possible(self, evidence: Codes) -> bool:
        """Whether a short search finds that it has mass under the whole model's evidence."""
        offsets, logs = self.whole.tables[:2]
        patience = PATIENCE + 4 * len(self.scopes.members)
        return not len(self.cliques) or finds_witness(
            self.scopes, offsets[self.cliques], logs[:, 0], evidence[self.variables], patience
        )

    def of(self, rows: Rows) -> Rows:
        """Its own variables' columns."""
        own = Rows([rows.columns[v] for v in self.variables.tolist()], len(rows), rows.weights)
        own.gaps = rows.gaps[self.variables]
        return own

    def compiled(self) -> tuple[CliqueTable, Offsets]:
        """Its own untied cliques, and the place in the whole `theta` of each of their entries."""
        kept = self.whole.cliques.plan(_kept_parts)
        key = self.variables.tobytes(), self.cliques.tobytes()
        if (own := kept.get(key)) is None:
            if len(kept) >= KEPT:
                kept.clear()
            own = kept[key] = CliqueTable(*self.scopes)
        sizes = np.diff(own.bounds)
        shifts = self.whole.cliques.offsets[self.cliques] - starts_of(sizes)[:-1]
        return own, np.arange(own.size) + shifts.repeat(sizes)


def roles_in(missing: Floats) -> np.ndarray:
    """Each variable's `Role`, from the fraction of rows in which it is missing."""
    roles = np.select([missing == 1, missing == 0], [Role.MISSING, Role.OBSERVED], Role.SOMETIMES)
    return roles.astype(np.uint8)


def _kept_parts(_: CliqueTable) -> dict[Any, CliqueTable]:
    return {}
