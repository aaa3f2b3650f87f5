"""Linear Gaussian nodes, integrated out for each joint state of their unobserved discrete parents.

Unobserved nodes that meet in a factor form a component, which is solved along its own elimination
tree. What it leaves is one table over its discrete parents. So the whole is a strong junction tree
(Lauritzen 1992): numbers are integrated before any label is summed.
"""

from collections.abc import Collection, Sequence
from itertools import permutations
from math import prod
from typing import Any

import numpy as np
import scipy.sparse

from gmexp._base.caching import cached_property
from gmexp._base.errors import TooLargeError, listing
from gmexp._base.matrices import LOG_TWO_PI
from gmexp._base.memory import MOST_AXES, check_memory
from gmexp._base.segments import starts_of
from gmexp._base.types import Floats
from gmexp._core.gaussian.equations import Equations
from gmexp._core.gaussian.minimum_degree import minimum_degree
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.points import as_dense
from gmexp.potentials.form import Local

from .checks import or_importance
from .entries import ALL, Chosen, Entries

# Evidence that meets a variance of 0 has infinite density. States that meet fewer such equations
# lose this much log density for each, which leaves them nothing unless the rest are impossible.
ATOM = 2.0**22
FEW = 16  # unknowns whose order of elimination is not worth a search
MOST_SHARED = 64  # columns up to which fully observed factors go through matrix products


class Component:
    """Some linear Gaussian factors on some rows, over the joint states of the `free` labels.

    The `unknown` nodes may be missing. The (rows, states) log densities go from `start` in a
    batch's vector.
    """

    def __init__(
        self,
        entries: Entries,
        factors: Sequence[Local],
        rows: Chosen,
        needed: np.ndarray,
        unobserved: Collection[int],
        start: int,
    ) -> None:
        form = self.form = entries.form
        self.rows, self.start, self.count = rows, start, entries.count(rows)
        self.free = tuple({v: None for f in factors for v in f.parents if v in unobserved})
        self.states = tuple(form.sizes[v] for v in self.free)
        self._check_size(len(factors))
        self.each, self.size = prod(self.states), self.count * prod(self.states)
        members = [(*f.regression.inputs, form.names[f.variable]) for f in factors if f.regression]
        self.names = list({name: None for own in members for name in own})
        self.unknown, links = self._order(
            [
                [v for v in (*f.summed, f.variable) if v in unobserved and v in form.gaussian]
                for f in factors
            ]
        )
        slots = {form.names[v]: slot for slot, v in enumerate(self.unknown)}
        order = sorted(
            range(len(factors)), key=lambda e: min(slots.get(u, len(slots)) for u in members[e])
        )
        factors, members = [factors[e] for e in order], [members[e] for e in order]
        blocks = [f.blocks[0] for f in factors]
        columns = {name: column for column, name in enumerate(self.names)}
        self._members = [[columns[name] for name in own] for own in members]
        self._firsts = np.array([form.regressions.slots[name].span.start for name in blocks])
        self.places = np.array([form.regressions.sum_starts[name] for name in blocks])
        self.system = (
            starts_of(list(map(len, members))),
            np.array([column for own in self._members for column in own], np.int32),
            np.array([slots.get(name, -1) for own in members for name in own], np.int32),
            self._firsts,
            starts_of(list(map(len, links))),
            np.array([slot for own in links for slot in own], np.int32),
        )
        self.values = np.ascontiguousarray(as_dense(entries.rows.points(self.names, rows)))
        self.bases = np.zeros((self.count, len(factors)), np.int32)
        self.offsets = np.zeros((self.each, len(factors)), np.int32)
        for e, local in enumerate(factors):
            stride = 1
            for v in reversed(local.parents):
                if v in self.free:
                    grid = self.offsets.reshape(
                        prod(self.states[: self.free.index(v)]), form.sizes[v], -1, len(factors)
                    )
                    grid[..., e] += stride * np.arange(form.sizes[v], dtype=np.int32)[:, None]
                else:
                    self.bases[:, e] += stride * entries.rows.codes[v][rows]
                stride *= form.sizes[v]
        is_needed = np.array([needed[local.variable][rows] for local in factors])
        self.bases |= is_needed.T.view(np.int8) - 1  # -1 where it is left out
        self._is_shared = (
            not self.unknown
            and self.count > 64
            and self.each > 1
            and not np.isnan(self.values).any()
            and len(self.names) <= MOST_SHARED
        ) and not self.bases.any()

    def on(self, row: MixedRows) -> "Component":
        """A copy for another single row, with the same labels and the same missing values."""
        other = object.__new__(Component)
        vars(other).update(vars(self))
        if all(name in row.columns for name in self.names):
            other.values = np.concatenate([row.columns[name] for name in self.names], dtype=float)[
                None
            ]
        else:
            other.values = np.ascontiguousarray(as_dense(row.points(self.names, ALL)))
        return other

    def of(self, vector: Floats) -> Floats:
        """A (rows, states) view of its entries in a batch's vector."""
        return vector[self.start : self.start + self.size].reshape(self.count, self.each)

    def densities(self, parameters: Floats, out: Floats) -> Any:
        """Write the log densities. Return the most variances of 0 that each row meets, if any."""
        if self._is_shared and self._shared_densities(parameters, out):
            return None
        atoms = np.empty(out.shape, np.int32)
        self._solver(parameters).densities(out, atoms)
        if not np.count_nonzero(atoms):
            return None
        most = np.where(out > -np.inf, atoms, 0).max(axis=1)
        out -= ATOM * (most[:, None] - atoms)
        return most

    def moments(self, parameters: Floats, variables: Sequence[int]) -> Floats:
        """The (rows, states, 2, variables) means and variances of some of the `unknown`."""
        slots = {variable: slot for slot, variable in enumerate(self.unknown)}
        check_memory(2 * self.size * len(variables), "these nodes' mixtures", "ask for fewer")
        found = np.empty((self.count, self.each, 2, len(variables)))
        self._solver(parameters).moments(np.array([slots[v] for v in variables], np.int32), found)
        return found

    def draw(self, parameters: Floats, rng: np.random.Generator | None) -> Floats:
        """(rows, unknown) joint draws, or with no `rng` the means, where no label is free."""
        shape = self.count, len(self.unknown)
        noise = np.zeros(shape) if rng is None else rng.standard_normal(shape)
        self._solver(parameters).draw(noise)
        return noise

    def root(self, parameters: Floats, state: int = 0) -> tuple[Floats, Floats]:
        """In one state of the first row: the `unknown`'s means, and R, their covariance's root."""
        n = len(self.unknown)
        check_memory(3 * n * (n + len(self.names)), "a joint marginal", "draw a sample")
        first, draws = np.zeros(n + 1, np.intp), np.eye(n + 1, n)
        Equations(
            self.system, self.values[first], self.bases[first], self.offsets[state:], parameters
        ).draw(draws)
        return draws[-1], draws[:-1] - draws[-1]

    def statistics(self, parameters: Floats, shares: Floats, weights: Floats, sums: Floats) -> None:
        """Add the factors' expected statistics to `sums`, given each state's share of each row."""
        if self._is_shared and self._shared_statistics(shares, weights, sums):
            return
        self._solver(parameters).accumulate(shares, weights, self.places, sums)

    def _order(self, families: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
        return _eliminate(families)

    def _solver(self, parameters: Floats) -> Equations:
        return Equations(self.system, self.values, self.bases, self.offsets, parameters)

    def _shared_densities(self, parameters: Floats, out: Floats) -> bool:
        """As in a mixture, where all rows share each state's parameters. False at a 0 variance."""
        origin = self.values[0]
        whitening = np.zeros((self.each, len(self._members), len(origin)))
        intercepts, variances = np.empty((2, self.each, len(self._members)))
        for e, own in enumerate(self._members):
            cells = self._firsts[e] + self.offsets[:, e, None] * (len(own) + 1)
            found = parameters[cells + np.arange(len(own) + 1)]
            whitening[:, e, own[:-1]], whitening[:, e, own[-1]] = found[:, 1:-1], -1
            intercepts[:, e], variances[:, e] = found[:, 0], found[:, -1]
        if not variances.all():
            return False
        whitening = np.concatenate([whitening, (intercepts + whitening @ origin)[..., None]], 2)
        matrix = (whitening / np.sqrt(2 * variances)[..., None]).reshape(-1, len(origin) + 1)
        constants = (np.log(variances) + LOG_TWO_PI).sum(axis=1) / -2
        step = 2**16 // len(matrix) + 1
        for first in range(0, self.count, step):
            residuals = (matrix @ self._centred[:, first : first + step]).reshape(
                *variances.shape, -1
            )
            out[first : first + step] = constants - np.einsum("sen,sen->ns", residuals, residuals)
        return True

    def _shared_statistics(self, shares: Floats, weights: Floats, sums: Floats) -> bool:
        """One scatter of all the columns for each state; False unless each has cells of its own."""
        widths = [2 + len(own) * (1 + len(own)) for own in self._members]
        cells = self.places + self.offsets * widths
        if len(np.unique(cells)) < cells.size or sums[cells].any():
            return False
        columns, weighed = self._centred[:-1], np.ascontiguousarray(shares.T) * weights
        totals = weighed.sum(axis=1)
        means = weighed @ columns.T / np.where(totals > 0, totals, 1)[:, None]
        products, roots = np.zeros((self.each, len(columns), len(columns))), np.sqrt(weighed)
        for first in range(0, self.count, 2048):
            for state, mean in enumerate(means):
                block = columns[:, first : first + 2048] - mean[:, None]
                block *= roots[state, first : first + 2048]
                products[state] += block @ block.T
        counts, means = shares.sum(axis=0), means + self.values[0]
        for e, own in enumerate(self._members):
            square = np.tril(products[:, own][:, :, own]).reshape(self.each, -1)
            found = np.column_stack([counts, totals, means[:, own], square])
            sums[cells[:, e, None] + np.arange(widths[e])] = found
        return True

    @cached_property
    def _centred(self) -> Floats:
        """The columns, as rows and about the first row's values; then a row of ones."""
        return np.vstack([(self.values - self.values[0]).T, np.ones(self.count)]).copy("C")

    def _check_size(self, n_factors: int) -> None:
        count = prod(self.states) * (4 * self.count + n_factors)
        if count > 2**22:
            names = listing([self.form.names[v] for v in self.free], 5)
            work = f"an integral for each joint state of {len(self.free)} labels ({names})"
            advice = "observe more of them" + or_importance(self.form)
            if count >= 2**31 or len(self.free) >= MOST_AXES // 2:
                raise TooLargeError(f"{work} is too much work; {advice}")
            check_memory(count, work, advice)


def _eliminate(families: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """An order of the families' variables, and the later places that each is joined to."""
    variables = list({v: None for family in reversed(families) for v in reversed(family)})
    if len(variables) > FEW:
        numbers = {v: number for number, v in enumerate(variables)}
        pairs = [
            (numbers[u], numbers[v]) for family in families for u, v in permutations(family, 2)
        ]
        graph = scipy.sparse.csr_array(
            (np.ones(len(pairs)), np.transpose(pairs)), (len(numbers),) * 2
        )
        order = minimum_degree(graph.indptr.astype(np.int64), graph.indices.astype(np.int32), 2e7)
        if order is None:
            raise TooLargeError(
                f'{len(numbers):,} real nodes are too densely joined; try method="importance"'
            )
        variables = [variables[number] for number in order]
    places = {v: place for place, v in enumerate(variables)}
    links: list[set[int]] = [set() for _ in variables]
    for family in filter(None, families):
        first, *rest = sorted(places[v] for v in family)
        links[first].update(rest)
    for own in filter(None, links):
        links[min(own)].update(own - {min(own)})
    return variables, list(map(sorted, links))


def settled(sums: Floats, atoms: Floats) -> tuple[Floats, np.ndarray]:
    """Rows' log densities without `ATOM` or any infinite factor, and whether they have one."""
    lost = np.clip(np.round(np.where(sums > -np.inf, sums, 0) / -ATOM), 0, atoms)
    return sums + ATOM * lost, (atoms > lost) & (sums > -np.inf)
