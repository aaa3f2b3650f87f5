"""A form on some rows: the entries that they need, and tables to sum out missing values.

All the numbers lie in one flat vector. As `natural` parameters, it has a *case* for each factor,
row and joint state of the unobserved parents, and the undirected part's tables. `normalise` turns
the cases into log probabilities in place. A row's log probability is then a sum of some entries,
plus the log-partition of its group's tables, less that of the undirected part.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gmexp._base.caching import cached_property
from gmexp._base.errors import ModelError
from gmexp._base.memory import check_memory
from gmexp._base.types import Floats, Offsets
from gmexp._core.tables import softmax
from gmexp.data.mixed_rows import MixedRows
from gmexp.inference.methods import choose
from gmexp.likelihoods import Likelihood
from gmexp.potentials.form import Form, Local, Term
from gmexp.structure.cliques import CliqueTable

from .checks import needed_nodes, outside_domain
from .entries import ALL, Chosen, Entries
from .gaussians import Component
from .grouping import group_rows, joined
from .normal_field import NormalField

ZERO, NEVER = -1, -2  # the places, at the vector's end, of the constants 0 and -inf


class Cases(NamedTuple):
    """`each` cases for each of some rows, from `start`, one for each joint state of `free`."""

    rows: Chosen
    start: int
    free: tuple[int, ...]
    each: int


class Run(NamedTuple):
    """Consecutive cases of `width` entries. With a likelihood, the rest is of their values."""

    span: slice
    width: int
    likelihood: Likelihood | None = None
    statistics: Any = None
    log_base: Any = None  # NaN where the value is not observed

    def of(self, vector: Floats) -> Floats:
        return vector[self.span].reshape(-1, self.width)


class Logs(NamedTuple):
    """A batch's vector; each run's expected statistics; and the variances of 0 that rows meet."""

    vector: Floats
    means: list[Floats]
    atoms: Floats


class Group:
    """Rows that share one structure over the variables `free`, and where their tables lie.

    `real` has the linear Gaussian nodes that some of them leave unobserved.
    """

    def __init__(
        self, rows: Chosen, count: int, free: Sequence[int], real: Sequence[int] = ()
    ) -> None:
        self.rows, self.count, self.free, self.real = rows, count, list(free), real
        self.numbers = {variable: number for number, variable in enumerate(free)}
        self.scopes: list[Sequence[int]] = []
        self._tables: list[np.ndarray] = []

    def add(self, scope: Sequence[int], places: np.ndarray, sizes: Sequence[int]) -> None:
        shape = self.count, *(sizes[variable] for variable in scope)
        self.scopes.append(scope)
        self._tables.append(np.broadcast_to(places, shape).reshape(self.count, -1))

    def finish(self, sizes: Sequence[int], n_logs: int) -> None:
        numbered = [[self.numbers[variable] for variable in scope] for scope in self.scopes]
        self.cliques = CliqueTable.from_scopes([sizes[v] for v in self.free], numbered)
        work = f"the tables of {self.count:,} rows"
        check_memory(5 * self.count * self.cliques.size, work, "use smaller cliques")
        self.places, self._tables = np.concatenate(self._tables, axis=1, dtype=np.intp), []
        self.places = np.ascontiguousarray(
            np.where(self.places < 0, self.places + n_logs, self.places)
        )

    def add_expected(
        self, logs: Floats, weights: Floats, counts: Floats, method: str, options: Mapping[str, Any]
    ) -> tuple[Floats, bool]:
        """Add the rows' weighted marginals to `counts`. Return each `g`, and if all converged."""
        if len(self.free) == 1 and all(self.scopes):  # a mixture
            sums, shares = np.empty((2, self.count, self.cliques.cards[0]))
            log_partitions, converged = np.empty(self.count), True
            softmax.sum_tables(logs, self.places, sums)
            softmax.normalise(sums, shares, log_partitions)
        else:
            engine = self.engine(method, options)
            log_partitions, shares = engine.batch(logs[self.places], True)
            converged = not engine.unconverged
        softmax.add_shares(counts, self.places, shares, weights)
        return log_partitions, converged

    def log_partitions(self, logs: Floats, method: str, options: Mapping[str, Any]) -> Floats:
        return self.engine(method, options).batch(logs[self.places], False)[0]

    def engine(self, method: str, options: Mapping[str, Any]) -> Any:
        return choose(method, options)(np.zeros(self.cliques.size), self.cliques, **options)


class Batch:
    """A node is left out of a row where neither it nor a descendant is observed or `wanted`.

    wanted: a mask of variables by rows, or by one column.
    pseudo: score each variable of the undirected part given its neighbours, which are observed.
    merge: let rows that miss different values share a group, which changes no exact result.
    skipped: variables whose factors are left out, and -1 for the undirected part.
    """

    def __init__(
        self,
        form: Form,
        rows: MixedRows,
        wanted: Any = False,
        pseudo: bool = False,
        merge: bool = True,
        skipped: Collection[int] = (),
    ) -> None:
        self.form, self.rows = form, rows
        self.needed = needed_nodes(form, rows, wanted)
        self.hidden = self.needed & (rows.codes < 0)
        self.hidden[list(form.likelihoods.keys() - form.gaussian)] = False
        nowhere = np.empty(0, np.int64)
        self.entries = Entries(form, rows, lambda v: nowhere if v in skipped else self._active(v))
        factors = [local for local in form.locals if local.variable not in skipped]
        has_field = bool(form.field_variables) and -1 not in skipped
        factors += form.pseudo_locals() if pseudo and has_field else []
        field = form.field if has_field and not pseudo else {}
        scopes = [(*f.summed, f.variable) for f in factors] + list(field)
        if skipped:
            used = {*chain.from_iterable(scopes), *form.field_variables * has_field}
            self.hidden[[v for v in range(len(form.names)) if v not in used]] = False
        self.groups: list[Any] = []
        self._make_groups(scopes, merge)
        self.direct: list[tuple[Chosen, int, int, Chosen]] = []  # rows, start, size, cells
        self.cases: dict[int, list[Cases]] = defaultdict(list)
        self.runs = self._add_runs([local for local in factors if not local.regression])
        is_joint, is_normal = has_field and not pseudo, form.is_normal_field
        self.normaliser = self._add_field(field) if is_joint and not is_normal else None
        normal = [NormalField(form, self.entries)] if is_joint and is_normal else []
        self.size, self.components = self.entries.size, list[Component]()
        self._add_components([local for local in factors if local.regression])
        self._finish()
        self.groups += normal

    def _finish(self) -> None:
        self.groups = [group for group in self.groups if group.free]
        for group in [*self.groups, *filter(None, [self.normaliser])]:
            group.finish(self.form.sizes, self.size + 2)

    def normalise(self, natural: Floats, regressions: Floats) -> Logs | None:
        """The entries as logs, at these parameters; None outside a likelihood's domain."""
        if not natural.max(initial=0) < np.inf:
            return None
        logs, means, atoms = np.empty(self.size + 2), [], np.zeros(len(self.rows))
        logs[: len(natural)], logs[NEVER], logs[ZERO] = natural, -np.inf, 0
        for component in self.components:
            if (found := component.densities(regressions, component.of(logs))) is not None:
                atoms[component.rows] += found
        for run in self.runs:
            theta = run.of(logs)
            if run.likelihood is None:
                means.append(np.empty(theta.shape))
                softmax.normalise(theta, means[-1])
                continue
            if not run.likelihood.contains(theta).all():
                return None
            with np.errstate(over="ignore", invalid="ignore"):
                g, mu = run.likelihood.log_partition(theta.copy())
                density = np.einsum("np,np->n", theta, run.statistics) - g + run.log_base
            if not np.isfinite(g).all():
                return None
            theta[:, 0] = np.where(np.isnan(run.log_base), 0, density)
            means.append(mu)
        return Logs(logs, means, atoms)

    def logs(self, natural: Floats, regressions: Floats) -> Logs:
        """`normalise`, or an error that names the place."""
        if (found := self.normalise(natural, regressions)) is None:
            raise self.outside(natural)
        return found

    def outside(self, natural: Floats) -> ModelError:
        """The error for the first case at which `normalise` fails."""
        for local in self.form.locals:
            for cases in self.cases[local.variable] * (local.variable in self.form.likelihoods):
                theta, rows = self.theta(natural, local.variable, cases)
                if error := outside_domain(self.form, local, theta, self.rows, rows):
                    return error
        return ModelError("the log-potentials overflow; use smaller weights or inputs")

    def theta(self, vector: Floats, variable: int, cases: Cases) -> tuple[Floats, Offsets]:
        """A view of these cases' (n, width) entries, and the row of each."""
        rows = np.arange(len(self.rows))[cases.rows].repeat(cases.each)
        width = self.form.sizes[variable]
        return vector[cases.start :][: len(rows) * width].reshape(-1, width), rows

    def direct_sums(self, logs: Floats) -> Floats:
        """For each row, the sum of the entries that involve none of its group's variables."""
        sums = np.zeros(len(self.rows))
        for rows, start, size, cells in self.direct:
            sums[rows] += logs[start : start + size][cells]
        return sums

    @cached_property
    def counts(self) -> Floats:
        """The weight of the rows on each of those entries."""
        counts, weights = np.zeros(self.size + 2), self.rows.weights
        for rows, start, size, cells in self.direct:
            own = None if weights is None else weights[rows]
            if isinstance(cells, slice):
                counts[start : start + size] = 1 if own is None else own
            elif own is None and size == 2:  # bincount stalls where it hits one cell again
                ones = np.count_nonzero(cells)
                counts[start : start + 2] += len(cells) - ones, ones
            else:
                counts[start : start + size] += np.bincount(cells, own, size)
        return counts

    @cached_property
    def counted(self) -> tuple[Offsets, Floats]:
        """The places and the values of the `counts` that are not 0. The rest may meet -inf."""
        places = np.flatnonzero(self.counts)
        return places, self.counts[places]

    def _active(self, variable: int) -> Chosen:
        if variable < 0 or self.needed[variable].all():
            return ALL
        return np.flatnonzero(self.needed[variable])

    def _make_groups(self, scopes: Sequence[tuple[int, ...]], merge: bool) -> None:
        sizes, touching = self.form.sizes, defaultdict(list)
        for scope in scopes:
            for variable in scope:
                touching[variable].append(scope)
        real = self.form.gaussian
        self.groups = [
            Group(
                rows, len(rows), [v for v in free if v not in real], [v for v in free if v in real]
            )
            for rows, free in group_rows(self.hidden, sizes, touching, real, merge)
        ]
        self._groups_of: dict[int, list[int]] = defaultdict(list)
        for number, group in enumerate(self.groups):
            for variable in group.real:
                self._groups_of[variable].append(number)
            for variable in group.free:
                # Each variable's own table comes first. It holds one that is not hidden to a state.
                self._groups_of[variable].append(number)
                codes = self.rows.codes[variable, group.rows].clip(0)[:, None]
                allowed = self.hidden[variable, group.rows, None] | (
                    codes == range(sizes[variable])
                )
                group.add((variable,), np.where(allowed, ZERO, NEVER), sizes)

    def _split(self, scope: Sequence[int], active: Chosen) -> list[tuple[Group | None, Chosen]]:
        """The active rows, by the group that frees some of `scope` in them, or None."""
        numbers = sorted({number for v in scope for number in self._groups_of.get(v, ())})
        if not numbers:
            return [(None, active)] if self.entries.count(active) else []
        left = np.zeros(len(self.rows), bool)
        left[active] = True
        parts: list[tuple[Group | None, Chosen]] = []
        for group in (self.groups[number] for number in numbers):
            parts.append((group, group.rows[left[group.rows]]))
            left[group.rows] = False
        return [part for part in [*parts, (None, np.flatnonzero(left))] if len(part[1])]

    def _add_runs(self, factors: Sequence[Local]) -> list[Run]:
        form, kinds, runs = self.form, defaultdict(list), []
        for local in factors:
            likelihood = form.likelihoods.get(local.variable)
            kinds[id(likelihood), form.sizes[local.variable]].append(local)
        for (_, width), alike in kinds.items():
            start, likelihood = self.entries.size, form.likelihoods.get(alike[0].variable)
            for local in alike:
                self._add_local(local)
            if (span := slice(start, self.entries.size)).stop == start:
                continue
            if likelihood is None:
                runs.append(Run(span, width))
            else:
                values = [
                    self._values(f.variable, c) for f in alike for c in self.cases[f.variable]
                ]
                runs.append(
                    Run(span, width, likelihood, *map(np.concatenate, zip(*values, strict=True)))
                )
        return runs

    def _add_local(self, local: Local) -> None:
        entries, sizes, variable = self.entries, self.form.sizes, local.variable
        whole, active = (*local.parents, variable), self._active(variable)
        is_real = variable in self.form.likelihoods
        is_small = prod(sizes[v] for v in local.parents) <= entries.count(active)
        if is_small and not (is_real or local.reads or _reads_rows(local.terms)):
            self._look_up(whole, active, entries.add(local.terms, whole, None), 0)
        else:
            self._add_cases(local)

    def _add_cases(self, local: Local) -> None:
        """Give each row a table of its own, over the node and its unobserved parents."""
        entries, sizes, variable = self.entries, self.form.sizes, local.variable
        is_real = variable in self.form.likelihoods
        for group, rows in self._split((*local.parents, variable), self._active(variable)):
            free = tuple(v for v in local.parents if group and v in group.numbers)
            start = entries.add(local.terms, (*free, variable), rows)
            size, each = entries.size - start, prod(sizes[v] for v in free)
            self.cases[variable].append(Cases(rows, start, free, each))
            cells = np.arange(0, size, sizes[variable]).reshape(-1, *(sizes[v] for v in free))
            if group and variable in group.numbers:
                cells, free = cells[..., None] + np.arange(sizes[variable]), (*free, variable)
            elif not is_real:
                cells += self.rows.codes[variable][rows].reshape(-1, *(1,) * len(free))
            self._place(group, rows, free, start, size, cells)

    def _look_up(self, scope: Sequence[int], active: Chosen, start: int, stride: int) -> None:
        """Give the rows their entries of a table over `scope`. Each row's is `stride` further."""
        size = self.entries.size - start
        for group, rows in self._split(scope, active):
            free = [v for v in scope if group and v in group.numbers]
            cells = self.entries.cells(scope, free, rows)
            if stride or not scope:
                cells = cells + stride * np.arange(len(self.rows))[rows].reshape(
                    -1, *(1,) * len(free)
                )
            self._place(group, rows, free, start, size, cells)

    def _place(
        self,
        group: Group | None,
        rows: Chosen,
        free: Sequence[int],
        start: int,
        size: int,
        cells: Any,
    ) -> None:
        if group is None or not free:
            self.direct.append((rows, start, size, cells))
            return
        places = start + cells
        if len(rows) < group.count:  # in the others, the factor is left out
            places = np.full((group.count, *cells.shape[1:]), ZERO)
            places[np.searchsorted(group.rows, rows)] = start + cells
        group.add(free, places, self.form.sizes)

    def _add_components(self, factors: Sequence[Local]) -> None:
        by_group: dict[Group, list[Local]] = defaultdict(list)
        for local in factors:
            for group, rows in self._split(
                (*local.summed, local.variable), self._active(local.variable)
            ):
                if group is None:
                    self._add_component([local], None, rows)
                else:
                    by_group[group].append(local)
        for group, touched in by_group.items():
            real, observed = set(group.real), defaultdict(list)
            scopes = [(*local.summed, local.variable) for local in touched]
            for part in joined(scopes, real):
                scope = frozenset(scopes[part[0]])
                if real.isdisjoint(scope):  # those with the same free labels share a table
                    observed[scope.intersection(group.free)].append(touched[part[0]])
                else:
                    self._add_component([touched[k] for k in part], group, group.rows)
            for alike in observed.values():
                self._add_component(alike, group, group.rows)

    def _add_component(self, factors: Sequence[Local], group: Group | None, rows: Chosen) -> None:
        unobserved = {*group.free, *group.real} if group else ()
        found = Component(self.entries, factors, rows, self.needed, unobserved, self.size)
        self.components.append(found)
        self.size += found.size
        cells = np.arange(found.size).reshape(-1, *found.states) if found.free else ALL
        self._place(group, rows, found.free, found.start, found.size, cells)

    def _add_field(self, field: Mapping[tuple[int, ...], list[Term]]) -> Any:
        """Add the undirected part's tables. Return the group whose log-partition is `g`."""
        sizes, n = self.form.sizes, len(self.rows)
        varies = any(map(_reads_rows, field.values()))
        normaliser = Group(ALL, n if varies else 1, self.form.field_variables)
        for scope, terms in field.items():
            own = _reads_rows(terms)
            start = self.entries.add(terms, scope, ALL if own else None)
            shape = [sizes[v] for v in scope]
            self._look_up(scope, ALL, start, prod(shape) * own)
            normaliser.add(scope, np.arange(start, self.entries.size).reshape(-1, *shape), sizes)
        if not field:
            normaliser.add(normaliser.free[:1], np.array(ZERO), sizes)
        return normaliser

    def _values(self, variable: int, cases: Cases) -> tuple[Floats, Floats]:
        """The statistics and the log base measure of a real variable, for each case."""
        likelihood = self.form.likelihoods[variable]
        seen = self.rows.codes[variable][cases.rows] >= 0
        values = self.rows.columns[self.form.names[variable]][cases.rows][seen]
        statistics = np.zeros((len(seen), self.form.sizes[variable]))
        log_base = np.full(len(seen), np.nan)
        if len(values):
            statistics[seen], log_base[seen] = (
                likelihood.statistics(values),
                likelihood.log_base(values),
            )
        return statistics.repeat(cases.each, axis=0), log_base.repeat(cases.each)


def _reads_rows(terms: Sequence[Term]) -> bool:
    return any(term.block >= 0 for term in terms)
