"""The tables of one query, laid out so that the next with the same pattern can reuse them."""

from math import prod
from typing import Any

import numpy as np

from gmexp._base.types import Floats
from gmexp.data.labels import Labels
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.states.variables import Variables
from gmexp.potentials.form import Fitted, Form
from gmexp.structure.cliques import CliqueTable

from .batch import Batch
from .gaussians import Component
from .queries import summable

SMALL = 2**10  # joint states of labels, for which all real nodes are solved at once
KEPT, LARGEST_KEPT = 256, 2**14  # the plans that a model keeps, and the entries in each


class Plan:
    """The engine sees `cliques` over the `free` labels. Every other node is clamped there.

    `summable` marks the nodes that have a marginal, and `too_wide` those that lack one for size.
    """

    def __init__(self, form: Form, fitted: Fitted, row: MixedRows) -> None:
        self.fitted, self.too_wide = fitted, _too_wide(form, row)
        self.summable = summable(form, row)[:, 0] & ~self.too_wide
        self.batch = batch = _widest_batch(form, row, self.summable)
        self.natural = batch.entries.at(fitted)
        self.logs = batch.logs(self.natural, fitted.regressions).vector
        self.free = batch.hidden.copy()
        self.free[list(form.gaussian)] = False
        self.evidence = np.where(self.free, -1, row.codes.clip(0))[:, 0].astype(np.int32)
        single = Labels([0], "a real node")
        self.variables = Variables({v: form.schema.labels.get(v, single) for v in form.names})
        scopes = [scope for group in batch.groups for scope in group.scopes]
        self.cliques = CliqueTable.from_scopes(self.variables.cards, [*scopes, (0,)])
        self.cliques_of = {tuple(scope): clique for clique, scope in enumerate(scopes)}
        nothing = np.full(self.variables.cards[0], -1)  # the last table holds the constant
        self._places = np.concatenate([*(group.places[0] for group in batch.groups), nothing])
        self._direct = np.array(
            [at + (0 if isinstance(c, slice) else c[0]) for _, at, _, c in batch.direct], int
        )
        self.component_of = {v: k for k, each in enumerate(batch.components) for v in each.unknown}

    def tables(self, row: MixedRows) -> tuple[Floats, int, list[Component]]:
        """For a row of this pattern: `theta`, the point masses that it can meet, and components."""
        logs, atoms, components = self.logs, 0, self.batch.components
        if components:
            logs, components = logs.copy(), [component.on(row) for component in components]
        for component in components:
            found = component.densities(self.fitted.regressions, component.of(logs))
            atoms += 0 if found is None else int(found[0])
        theta = logs[self._places]
        theta[len(theta) - self.variables.cards[0] :] = logs[self._direct].sum()
        return theta, atoms, components


def plan_for(form: Form, fitted: Fitted, row: MixedRows, kept: dict[Any, Plan]) -> Plan:
    """Where numbers enter only through linear Gaussians, a plan serves any values of them."""
    key = row.codes.tobytes()
    if (plan := kept.get(key)) is None:
        plan = Plan(form, fitted, row)
        reads_numbers = form.blocks or any(
            f.reads or (f.variable in form.likelihoods) for f in form.locals if not f.regression
        )
        if not reads_numbers and plan.batch.size <= LARGEST_KEPT:
            if len(kept) >= KEPT:
                kept.clear()
            kept[key] = plan
    return plan


def _too_wide(form: Form, row: MixedRows) -> np.ndarray:
    """A mask of the unobserved nodes whose table, or an ancestor's, could never be formed."""
    gaps, found = row.codes[:, 0] < 0, np.zeros(len(form.names), bool)
    for local in form.locals:
        size = prod(form.sizes[u] for u in local.parents if gaps[u])
        found[local.variable] = gaps[local.variable] and (
            size >= 2**31 or any(found[u] for u in local.summed)
        )
    return found


def _widest_batch(form: Form, row: MixedRows, summable: np.ndarray) -> Batch:
    """With every node that can be summed, but for linear Gaussian ones that would be costly.

    Those that have no observed descendant change no label's marginal, so they can wait.
    """
    wanted, gaps = summable.copy(), row.codes[:, 0] < 0
    parents = {u for f in form.locals if f.regression for u in f.parents if gaps[u]}
    if prod(form.sizes[u] for u in parents) > SMALL:
        wanted[list(form.gaussian)] = False
    return Batch(form, row, wanted[:, None])
