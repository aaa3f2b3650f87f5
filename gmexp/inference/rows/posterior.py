"""The answer to one query of a model with covariates, likelihoods or wide factors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmexp._base import html
from gmexp._base.caching import cached_property
from gmexp._base.checks import check_draws, generator
from gmexp._base.errors import UnsupportedError, listing
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.frames import frame_of
from gmexp.data.mixed_rows import MixedRows
from gmexp.inference.explanations.entropy import joint_entropy
from gmexp.inference.explanations.information import normal_entropy, normal_information
from gmexp.inference.explanations.marginal import Query
from gmexp.inference.methods import choose
from gmexp.inference.posterior import Posterior
from gmexp.inference.tables.posterior import DiscretePosterior
from gmexp.inference.tables.solutions import PrunedSolution
from gmexp.likelihoods.moments import Mixture, Normals

from .batch import Batch
from .gaussians import Component, settled
from .plan import SMALL, plan_for
from .queries import RowQueries


class RowPosterior(DiscretePosterior):
    """The distribution of every node, given one row of covariates and evidence."""

    def __init__(self, queries: RowQueries, row: MixedRows, soft: Mapping[int, Floats]) -> None:
        """`soft` has the log weights of some variables' states."""
        self._queries, self._row, self._soft = queries, row, soft
        self._plan = plan = plan_for(queries.form, queries.fitted, row, queries.plans)
        self._solved: dict[int, tuple[Floats, Floats, int]] = {}  # shares, moments, and a place
        (theta, self._atoms, self._components), cliques = plan.tables(row), plan.cliques
        if soft:
            self._check_summable(soft)
            cliques = cliques.extended([[v] for v in soft])
            theta = np.concatenate([theta, *soft.values()])
        engine = choose(queries.method, queries.options)(theta, cliques, **queries.options)
        solution = engine.run(plan.evidence)
        self.possible: bool = solution.possible

        def normaliser() -> float:
            group = plan.batch.normaliser
            return 0.0 if group is None else float(queries.log_partitions(group, plan.logs)[0])

        query = Query(engine, plan.evidence, len(plan.evidence), list(soft))
        super().__init__(solution, plan.variables, normaliser, query=query)

    @property
    def log_partition(self) -> float:
        """The log-partition with the evidence fixed; infinite at a point mass."""
        if not self._atoms:
            return self._solution.log_partition
        value, is_infinite = settled(
            np.array([self._solution.log_partition]), np.array([self._atoms])
        )
        return np.inf if is_infinite[0] else float(value[0])

    def marginal(self, *variables: Label) -> Any:
        """The probabilities of discrete variables' joint states, or one real one's distribution."""
        form, chosen = self._queries.form, self._chosen(variables)
        self._check_summable(chosen)
        if form.likelihoods.keys().isdisjoint(chosen):
            return super().marginal(*variables)
        return self._mixture(chosen[0]) if len(chosen) == 1 else self._joint_normal(chosen)

    def marginals(self) -> dict[Label, Any]:
        """Each discrete variable's probabilities, and each real one's `(mean, variance)`."""
        form = self._queries.form
        self._check_summable(range(len(form.names)))
        found: dict[Label, Any] = super().marginals()
        summaries: dict[int, list[tuple[float, float]]] = {}  # by the id of a component's moments
        for variable in form.likelihoods:
            name = form.names[variable]
            if variable not in form.gaussian:
                mixture = self._mixture(variable)
                found[name] = mixture.mean(), mixture.var()
            elif self._row.codes[variable, 0] >= 0:
                found[name] = float(self._row.columns[name][0]), 0.0
            else:
                shares, moments, place = self._integrated(variable)
                if id(moments) not in summaries:
                    means = shares @ moments[:, 0]
                    variances = shares @ (moments[:, 1] + (moments[:, 0] - means) ** 2)
                    summaries[id(moments)] = list(
                        zip(means.tolist(), variances.tolist(), strict=True)
                    )
                found[name] = summaries[id(moments)][place]
        return found

    def mode(self, *variables: Label) -> dict[Label, Any]:
        """The most probable states of the labels together, and the numbers' means given them.

        With `variables`, it is of those alone, and the others are summed out.
        """
        if variables:
            return self._marginal_mode(self._chosen(variables))
        self._check_summable(np.flatnonzero(self._plan.too_wide))
        filled = self._completed(self._watched(self._solution.mode())[:, None], None)
        return {name: column.tolist()[0] for name, column in as_frame(filled).items()}

    def modes(self, k: int, *variables: Label) -> list[tuple[dict[Label, Label], float]]:
        labels, numbers = self._by_kind(self._named(variables))
        if not labels or (variables and numbers):
            return Posterior.modes(self, k)
        self._check_summable(labels)
        return self._most_probable(labels, k)

    def entropy(self, *variables: Label) -> float:
        query = self._exact_query
        labels, numbers = self._by_kind(chosen := self._unobserved(self._named(variables)))
        self._check_summable(chosen)
        total = joint_entropy(query, labels)
        for component, slots in self._normal_parts(numbers, labels):
            for case, share in enumerate(self._shares(component.free)):
                if share > 0:
                    root = component.root(self._queries.fitted.regressions, case)[1][:, slots]
                    total += share * normal_entropy(root.T @ root)
        return float(total)

    def sensitivity(self, target: Label, state: Label) -> pd.DataFrame:
        return Posterior.sensitivity(self, target, state)

    def sample(self, n: int, *, seed: Seed = None) -> pd.DataFrame:
        """`n` rows drawn from this distribution, without the covariates."""
        n = check_draws(n, 4 * (len(self._positions) + len(self._row.columns)))
        rng = generator(seed)
        return as_frame(self._completed(self._watched(self._solution.sample(n, rng)), rng))

    @property
    def _observed(self) -> np.ndarray:
        return self._row.codes[:, 0] >= 0

    def _unobserved(self, variables: Sequence[int]) -> list[int]:
        return [v for v in variables if self._row.codes[v, 0] < 0]

    def _by_kind(self, variables: Sequence[int]) -> tuple[list[int], list[int]]:
        """The labels among them, and the numbers."""
        real = self._queries.form.likelihoods
        return [v for v in variables if v not in real], [v for v in variables if v in real]

    def _marginal_mode(self, chosen: list[int]) -> dict[Label, Any]:
        names, (labels, numbers) = self._queries.form.names, self._by_kind(chosen)
        self._check_summable(chosen)
        found = self._most_probable(labels, 1)[0][0]
        found.update({names[v]: self._row.columns[names[v]][0].tolist() for v in numbers})
        for component, slots in self._normal_parts(self._unobserved(numbers), labels):
            case = 0
            for v in component.free:
                states = self._variables.labels[v]
                case = case * len(states) + states.code(found[names[v]])
            means = component.root(self._queries.fitted.regressions, case)[0]
            found.update({names[component.unknown[slot]]: float(means[slot]) for slot in slots})
        return {names[v]: found[names[v]] for v in chosen}

    def _normal_parts(
        self, numbers: list[int], labels: Sequence[int]
    ) -> list[tuple[Component, list[int]]]:
        """The components of unobserved numbers that are normal given `labels`, and their slots."""
        form, parts = self._queries.form, []
        if not numbers:
            return []
        if others := [form.names[v] for v in numbers if v not in form.gaussian]:
            raise UnsupportedError(f"this needs labels or linear Gaussians, unlike {others[0]!r}")
        batch = Batch(form, self._row, np.isin(np.arange(len(form.names)), numbers)[:, None])
        for component in batch.components:
            if slots := [k for k, v in enumerate(component.unknown) if v in numbers]:
                if mixing := [form.names[v] for v in component.free if v not in labels]:
                    raise UnsupportedError(
                        f"{form.names[component.unknown[slots[0]]]!r} is a mixture over "
                        f"{listing(mixing)}, for which this has no closed form; observe those"
                    )
                parts.append((component, slots))
        return parts

    def _information(self, target: int) -> Floats:
        if target not in self._queries.form.likelihoods:
            return np.where(self._plan.free[:, 0], super()._information(target), np.nan)
        self._check_summable([target])
        self._normal_parts([target], ())
        found = np.full(len(self._positions), np.nan)
        found[self._plan.free[:, 0]] = 0  # or the target would be a mixture over them
        for v in self._unobserved(sorted(self._queries.form.gaussian - {target})):
            with suppress(UnsupportedError):
                covariance = self._normal_moments([v, target])[1]
                found[v] = normal_information(covariance[0, 1], *covariance.diagonal())
        return found

    def _findings(self) -> list[int]:
        form = self._queries.form
        return [v for v in super()._findings() if form.names[v] not in form.schema.constants]

    def _without(self, finding: int) -> Posterior:
        form, codes, columns = self._queries.form, self._row.codes.copy(), dict(self._row.columns)
        codes[finding], name = -1, form.names[finding]
        if finding in form.likelihoods:
            columns[name] = np.full(columns[name].shape, np.nan)
        soft = {v: logs for v, logs in self._soft.items() if v != finding}
        return RowPosterior(self._queries, replace(self._row, codes=codes, columns=columns), soft)

    def _completed(self, states: np.ndarray, rng: np.random.Generator | None) -> MixedRows:
        rows = self._row.select(np.zeros(states.shape[1], np.int64))
        codes = np.where(self._plan.free, states, rows.codes).astype(np.int32)
        return self._queries.descend(replace(rows, codes=codes), rng)

    def _mixture(self, variable: int) -> Mixture:
        form = self._queries.form
        likelihood = form.likelihoods[variable]
        if self._row.codes[variable, 0] >= 0:
            return Mixture.certain(self._row.columns[form.names[variable]][0])
        if variable in form.gaussian:
            shares, moments, place = self._integrated(variable)
            return Normals(shares, moments[:, 0, place], moments[:, 1, place])
        (cases,) = self._plan.batch.cases[variable]
        theta = self._plan.batch.theta(self._plan.natural, variable, cases)[0]
        return Mixture(likelihood, theta, self._shares(cases.free))

    def _joint_normal(self, variables: list[int]) -> Any:
        from scipy import stats  # slow to import

        return stats.multivariate_normal(*self._normal_moments(variables), allow_singular=True)

    def _normal_moments(self, variables: list[int]) -> tuple[Floats, Floats]:
        """Linear Gaussian nodes are linear in their noises, so unit noises give the covariance."""
        form, row = self._queries.form, self._row
        wanted = np.isin(np.arange(len(form.names)), variables)[:, None]
        batch = Batch(form, row, wanted) if form.gaussian.issuperset(variables) else None
        if batch is None or any(
            c.free and not set(c.unknown).isdisjoint(variables) for c in batch.components
        ):
            raise UnsupportedError(
                "a joint marginal is of labels, or of linear Gaussian nodes whose discrete "
                "ancestors are observed; otherwise draw a `sample`"
            )
        means = np.array([row.columns[form.names[v]][0] for v in variables])
        covariance = np.zeros((len(means), len(means)))
        for component in batch.components:
            own = [k for k, v in enumerate(variables) if v in component.unknown]
            if own:
                slots = [component.unknown.index(variables[k]) for k in own]
                centre, root = component.root(self._queries.fitted.regressions)
                means[own], covariance[np.ix_(own, own)] = (
                    centre[slots],
                    root[:, slots].T @ root[:, slots],
                )
        return means, covariance

    def _integrated(self, variable: int) -> tuple[Floats, Floats, int]:
        """A linear Gaussian node's mixture: shares, (parts, 2, nodes) moments, and its place."""
        if variable not in self._solved:
            form, number = self._queries.form, self._plan.component_of.get(variable)
            if number is None:
                batch = Batch(form, self._row, (np.arange(len(form.names)) == variable)[:, None])
                (component,) = (each for each in batch.components if variable in each.unknown)
            else:
                component = self._components[number]
            wanted = component.unknown if component.each <= SMALL else [variable]
            moments = component.moments(self._queries.fitted.regressions, wanted)[0]
            shares = self._shares(component.free)
            self._solved.update({v: (shares, moments, k) for k, v in enumerate(wanted)})
        return self._solved[variable]

    def _shares(self, variables: tuple[int, ...]) -> Floats:
        """The flat joint distribution of some unobserved labels."""
        if len(variables) < 2:
            return self._marginal(variables[0]) if variables else np.ones(1)
        clique, solution = self._plan.cliques_of.get(variables), self._solution
        if clique is None or (isinstance(solution, PrunedSolution) and solution.prefers_joints):
            shares = solution.joint(list(variables)).ravel()
        else:
            shares = self._statistics[slice(*self._plan.cliques.bounds[clique : clique + 2])]
        return shares / shares.sum()

    @cached_property
    def _statistics(self) -> Floats:
        return self._solution.statistics()

    def _check_summable(self, variables: Any) -> None:
        summable = self._plan.summable
        if not summable.all() and not summable[list(variables)].all():
            wanted = np.isin(np.arange(len(summable)), list(variables))[:, None]
            Batch(self._queries.form, self._row, wanted)  # whose error names the cause

    def _cells(self, variable: Label, marginal: Any) -> list[str]:
        if isinstance(marginal, tuple):
            return ["mean<br>variance", "<br>".join(html.text(np.round(m, 4)) for m in marginal)]
        return super()._cells(variable, marginal)


def as_frame(rows: MixedRows, variables: Sequence[int] | None = None) -> pd.DataFrame:
    """The variables of complete rows, or some of them, in the user's labels."""
    schema, columns = rows.schema, []
    chosen = range(len(schema.variables)) if variables is None else variables
    names = [schema.variables[variable] for variable in chosen]
    for name, variable in zip(names, chosen, strict=True):
        if name in schema.labels:
            columns.append(schema.labels[name].decode(rows.codes[variable]))
        else:
            columns.append(as_column(rows.columns[name]))
    return frame_of(names, columns, pd.RangeIndex(len(rows)))


def as_column(values: Floats) -> np.ndarray:
    """Numbers as they are, and vectors as one object for each row."""
    return values if values.ndim == 1 else np.fromiter(values, object, len(values))
