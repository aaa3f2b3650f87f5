"""A Gaussian DAG: each variable is a linear function of its parents, plus noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError, TooLargeError, listing
from gmexp._base.segments import starts_of
from gmexp._base.types import Codes, Floats, Label, Offsets
from gmexp._core.gaussian.linear_dag import add_parents, parents_first

from .pattern import Pattern

MOST_PAIRS = 2**27  # pairs among a variable and its parents, summed over the variables
STIFF = 1e5  # marginal / conditional variance above which forming the precision loses digits


class Root(NamedTuple):
    """A DAG's square root of the precision, `matrix.T @ matrix`, for variables centred at 0."""

    matrix: csr_array
    log_det: float  # of the precision
    stiff: bool  # whether the precision is too ill-conditioned to use in place of `matrix`


class Regressions(NamedTuple):
    """An intercept and a variance for each variable, and a weight for each arc."""

    intercepts: Floats
    variances: Floats
    weights: Floats


class Group(NamedTuple):
    """The variables that have the same number k of parents."""

    members: Codes  # (variables, k + 1): the parents, then the variable
    arcs: Offsets  # (variables, k)


class Conditionals:
    """Arcs from `parents` to `children`, sorted by child; arc `k` was `given[k]` in the input.

    Their natural parameters are laid out as `theta` is, with arcs in place of edges: each
    variable's intercept, then -1/2, then each arc's weight, all over the child's variance.
    """

    def __init__(
        self,
        names: Sequence[Label],
        parents: np.ndarray,
        children: np.ndarray,
        pattern: Pattern | None = None,
    ) -> None:
        """`pattern` is the moral graph, if the caller has it."""
        self.names, self.n = names, len(names)
        self.given = np.argsort(children, kind="stable")
        self.parents = parents[self.given].astype(np.int32)
        self.children = children[self.given].astype(np.int64)
        self.starts = starts_of(np.bincount(children, minlength=self.n))
        self.size = 2 * self.n + len(parents)
        if pattern is not None:
            self.pattern = pattern

    @cached_property
    def order(self) -> Codes:
        order = parents_first(self.starts, self.parents)
        if len(order) < self.n:
            left = (self.names[v] for v in np.setdiff1d(np.arange(self.n), order))
            raise ModelError(f"the factors' inputs make a cycle, among {listing(left)}")
        return order

    @cached_property
    def groups(self) -> list[Group]:
        counts, groups = np.diff(self.starts), []
        if np.sum((counts + 1.0) ** 2) > MOST_PAIRS:
            raise TooLargeError(
                f"the variables and their parents make over {MOST_PAIRS:,} pairs; "
                f"{self.names[int(counts.argmax())]!r} has {counts.max():,} parents"
            )
        for count in np.unique(counts):
            variables = np.flatnonzero(counts == count).astype(np.int32)
            arcs = self.starts[variables, None] + np.arange(count)
            groups.append(Group(np.column_stack([self.parents[arcs], variables]), arcs))
        return groups

    @cached_property
    def pattern(self) -> Pattern:
        ends = [np.zeros((2, 0), np.int32)]
        for members, _ in self.groups:
            pairs = np.triu_indices(members.shape[1], 1)
            ends.append(np.stack([members[:, side].ravel() for side in pairs]))
        return Pattern.joining(self.names, *np.concatenate(ends, axis=1))

    @cached_property
    def places(self) -> list[Offsets]:
        """For each group, the pattern's index of each pair of members: (variables, k+1, k+1)."""
        return [self.pattern.find(m[:, :, None], m[:, None, :]) for m, _ in self.groups]

    def find(self, parents: np.ndarray, children: np.ndarray) -> Offsets:
        """The index of each arc, or -1 where there is no such arc."""
        keys, wanted = self.children * self.n + self.parents, children * self.n + parents
        order = np.append(np.argsort(keys), -1)
        found = order[np.searchsorted(keys[order[:-1]], wanted)]
        return np.where(np.append(keys, -1)[found] == wanted, found, -1)

    def natural(self, given: Regressions) -> Floats:
        precisions = 1 / given.variances
        couplings = given.weights * precisions[self.children]
        return np.concatenate([given.intercepts * precisions, -precisions / 2, couplings])

    def regressions(self, natural: Floats) -> Regressions:
        n = self.n
        fields, squares, couplings = natural[:n], natural[n : 2 * n], natural[2 * n :]
        if not (valid := squares < 0).all():
            name = self.names[int(valid.argmin())]
            raise ModelError(f"given its inputs, {name!r} has no positive variance")
        variances = -0.5 / squares
        return Regressions(fields * variances, variances, couplings * variances[self.children])

    def from_parents(self, weights: Floats, values: Floats) -> Floats:
        """For each variable, the weighted sum of its parents' `values`: (n,)."""
        return np.bincount(self.children, weights * values[self.parents], self.n).astype(np.float64)

    def descend(self, weights: Floats, own: Floats) -> Floats:
        """Turn `own`, intercepts plus noise of shape (n, cases), into values, in place."""
        add_parents(self.order, self.starts, self.parents, weights, own)
        return own

    def precision(self, given: Regressions) -> Floats:
        """The joint precision's entries: the diagonal, then the edges of `pattern`."""
        total = np.zeros(self.pattern.size - self.n)
        for (members, arcs), places in zip(self.groups, self.places, strict=True):
            rows = np.column_stack([-given.weights[arcs], np.ones(len(arcs))])
            scaled = rows / given.variances[members[:, -1:]]
            np.add.at(total, places.ravel(), (rows[:, :, None] * scaled[:, None, :]).ravel())
        total[self.n :] /= 2  # each edge was counted in both triangles
        return total

    def joint(self, given: Regressions) -> tuple[Floats, Floats, Root]:
        """`theta` of the centred variables, the mean (n,), and the precision's square root."""
        deviations = np.sqrt(given.variances)
        # A few draws estimate each variance well enough to compare it with the conditional one.
        noise = np.random.default_rng(0).standard_normal((self.n, 4)) * deviations[:, None]
        found = self.descend(given.weights, np.column_stack([given.intercepts, noise]))
        with np.errstate(over="ignore", invalid="ignore"):
            entries = self.precision(given)
            ratios = entries[: self.n] * np.mean(found[:, 1:] ** 2, axis=1)
        if not (finite := np.isfinite(ratios + found[:, 0])).all():
            name = self.names[int(finite.argmin())]
            raise ModelError(f"the mean, variance or precision of {name!r} overflows")
        ends, every = self.starts[1:], np.arange(self.n + 1)
        coefficients = np.insert(-given.weights / deviations[self.children], ends, 1 / deviations)
        members = np.insert(self.parents, ends, every[:-1])
        matrix = csr_array((coefficients, members, self.starts + every), (self.n, self.n))
        root = Root(matrix, -np.log(given.variances).sum(), ratios.max(initial=0) > STIFF)
        theta = np.concatenate([np.zeros(self.n), entries * self.pattern.multiples])
        return theta, found[:, 0].copy(), root
