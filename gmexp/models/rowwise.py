"""The model of a family with covariates, kernels, likelihoods or wide factors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_draws, generator
from gmexp._base.errors import DataError, ImpossibleEvidenceError, UnsupportedError, listing, warn
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.cells import is_missing
from gmexp.data.frames import Data, Frame, name_index
from gmexp.data.mixed_rows import MixedRows
from gmexp.data.shards import Shards, frames_of
from gmexp.data.states.variables import Variables, by_variable
from gmexp.inference.engine import warn_unconverged
from gmexp.inference.importance.networks import RowNetwork
from gmexp.inference.methods import IMPORTANCE, choose
from gmexp.inference.rows.checks import read_rows, supported
from gmexp.inference.rows.normal_queries import NormalQueries
from gmexp.inference.rows.posterior import RowPosterior, as_column, as_frame
from gmexp.inference.rows.queries import RowQueries
from gmexp.kernels import Kernel, Spectrum
from gmexp.learning.rows.curvature import MOST_EXPLICIT
from gmexp.learning.rows.fit import RowFit
from gmexp.learning.rows.identifiable import count_parameters
from gmexp.learning.rows.information import Covariance
from gmexp.learning.rows.one_node import LatentPosterior, OneNode
from gmexp.learning.settings import FitSettings
from gmexp.potentials.declared import covariates_of, likelihoods_of
from gmexp.potentials.form import INTERVENTIONS, Fitted, Form
from gmexp.potentials.monomials import with_statistics
from gmexp.potentials.row_blocks import FittedExpansion, KernelBlock, Shape
from gmexp.potentials.table_form import TableForm
from gmexp.structure.factors import Block, Expansion, Factor, Fixed, reads_inputs

from .discrete import DiscreteModel
from .joint import _Result, not_fitted, with_jobs
from .protocol import Description


class RowModel(DiscreteModel):
    """A distribution over labels and numbers, given covariates. Each row has tables of its own.

    `theta`, `cliques` and the like exist only where one set of tables serves every row.
    """

    log_marginal_likelihood_ = _Result(
        "a fit in which each node has a conjugate prior or is a Gaussian process; a file or a copy "
        "has that of a process only if it had been computed, and latent_posterior computes it",
        "Cheeseman and Stutz's",
    )

    @cached_property
    def inputs(self) -> list[Label]:
        """The covariates: the columns that the model is conditioned on."""
        return covariates_of(self._factors, self._positions)

    def declared_factors(self) -> Sequence[Factor]:
        factors = super().declared_factors()
        if self._family.real:
            return with_statistics(factors, self.variables, self._graph.is_directed())
        return factors

    @property
    def weights_(self) -> dict[Label, Any]:
        """Each block's weights by name. An expansion's are its `points` and `coefficients`."""
        form, fitted = self._compiled, self._fitted
        found = form.design.named(form.design.weights) | form.regressions.named(fitted.regressions)
        for block, function in zip(form.blocks, fitted.blocks, strict=True):
            if isinstance(block, KernelBlock):
                found[block.name] = FittedExpansion(
                    {k: v.copy() for k, v in block.fitted(function).items()}
                )
                found[block.name].kernel = function.kernel
        return found

    @property
    def n_parameters(self) -> int:
        """The number of free parameters: identifiable weights that are not fixed."""
        form = self._compiled
        count = count_parameters(form, vars(self).get("_seen", {}).get("information"))
        if count is None and (form.blocks or form.likelihoods):
            raise UnsupportedError(
                "n_parameters counts a DAG's tables and regressions, and its features where the "
                "fit found a weight_covariance; which other weights can be told apart depends on "
                "the data, so count those in weights_"
            )
        return super().n_parameters if count is None else count

    def weight_covariance(self) -> pd.DataFrame:
        """The inverse Fisher information of the weights that the last fit found by descent."""
        known, design = vars(self).get("_seen", {}).get("information"), self._compiled.design
        if known is None:
            raise UnsupportedError(
                f"weight_covariance needs a converged fit of up to {MOST_EXPLICIT} weights of a "
                "DAG's features, with no kernel and no missing values in their nodes"
            )
        places, matrix, flat = Covariance.of(known, design)
        if flat.size:
            warn("not every weight is identifiable, so this is a pseudo-inverse", UserWarning)
        if known["sampled"]:
            warn("this covariance is estimated from a sample of the rows", UserWarning)
        names = name_index(design.weight_names())[places]
        return pd.DataFrame(matrix, names, names)

    def infer(
        self,
        evidence: Mapping[Label, Any] | None = None,
        *,
        likelihood: Mapping[Label, Any] | None = None,
        method: str = "exact",
        **options: Any,
    ) -> Any:
        """The posterior given `evidence`, a dict of the covariates and the observed nodes."""
        queries, form = self._queries(method, options), self._compiled
        given, covariates = dict(by_variable(evidence, "evidence")), form.schema.covariates
        form.schema.check_covariates(given, "the evidence")
        for name in given.keys() - covariates.keys() - self._positions.keys():
            if name not in covariates_of(self.declared_factors(), self._positions):  # before `do`
                self._position(name)
        soft = {} if likelihood is None else Variables(form.schema.labels).soft_evidence(likelihood)
        soft = {form.positions[list(form.schema.labels)[k]]: logs for k, logs in soft.items()}
        row = supported(form.schema.read_one(given), form)
        if method == IMPORTANCE:
            return queries.posterior(*self._network.given(row, 0), soft)
        if form.is_normal_field:
            return queries.checked(queries.posterior(row))
        queries.plans = self._plans
        posterior = RowPosterior(queries, row, soft)
        if not posterior.possible:
            shown = [f"{v!r} = {x!r}" for v, x in given.items() if v not in covariates]
            raise ImpossibleEvidenceError(
                f"the evidence has probability zero: {', '.join(shown[:40])}"
            )
        if not posterior.converged:
            warn_unconverged(method)
        return posterior

    def do(self, values: Mapping[Label, Any]) -> Any:
        """The DAG in which these variables are set from outside, and so lose their parents."""
        form, graph = self._compiled, self.graph
        if form.field_variables:
            raise UnsupportedError("do needs a DAG; in an undirected model, condition with infer")
        given = dict(by_variable(values, "an intervention"))
        for variable, value in given.items():
            position = self._position(variable)
            if is_missing(value):
                raise DataError(f"an intervention needs a value for {variable!r}, not {value!r}")
            if position in form.likelihoods:
                given[variable] = (
                    form.likelihoods[position].validate([value], repr(variable))[0].tolist()
                )
            else:
                given[variable] = self._labels[variable].values[self._labels[variable].code(value)]
        graph.graph[INTERVENTIONS] = {**graph.graph.get(INTERVENTIONS, {}), **given}
        return self._family.build(graph)

    def log_prob(self, data: Data, *, n_jobs: int | None = None, **options: Any) -> Floats:
        """The log probability of each row given its covariates, with missing cells summed out."""
        frames = frames_of(data, self._positions)
        queries = self._queries("exact", options, frames.task_jobs(n_jobs))
        return np.concatenate(frames.gather(_log_probs, queries))

    def predict_proba(
        self,
        data: Data,
        v: Label,
        *,
        method: str = "exact",
        n_jobs: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The distribution of `v` given the rest of each row; NaN for an impossible row."""
        queries, position = self._queries(method, options, n_jobs), self._position(v)
        if v in self._real:
            raise UnsupportedError(f"{v!r} is real, and has no states; use predict")
        rows = self._read(data, v)
        found = queries.checked(queries.marginals(rows, position))
        return pd.DataFrame(found, rows.index, self._labels[v].index.set_names([v]))

    def predict(
        self,
        data: Data,
        v: Label,
        *,
        method: str = "exact",
        n_jobs: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The `mean` and `variance` of a real `v` given the rest of each row.

        For a vector, each of the two has a column for each entry.
        """
        queries, position = self._queries(method, options, n_jobs), self._position(v)
        if v not in self._real:
            raise UnsupportedError(f"{v!r} has states; use predict_proba")
        rows, names = self._read(data, v), ["mean", "variance"]
        found = queries.checked(queries.moments(rows, position))
        columns = (
            pd.MultiIndex.from_product([names, range(found.shape[2])])
            if self._real[v].shape
            else names
        )
        return pd.DataFrame(found.reshape(len(rows), len(columns)), rows.index, columns)

    def latent_posterior(self, data: Data, v: Label) -> LatentPosterior:
        """The posterior of the Gaussian process `v`, given `data`, which is usually that of `fit`.

        It has the fitted kernels and inducing points, and integrates over the functions.
        """
        node = OneNode(self._compiled, self._position(v))
        return LatentPosterior(node, node.condition(node.rows_of(data), self.weights_))

    def impute(
        self, data: Data, *, method: str = "exact", n_jobs: int | None = None, **options: Any
    ) -> pd.DataFrame:
        """The frame with missing labels at their joint mode, and then numbers at their means."""
        queries, frame = self._queries(method, options, n_jobs), Frame(data, self._positions)
        rows = read_rows(frame, self._compiled)
        whole, absent = queries.checked(queries.completed(rows)), np.full(len(rows), None)
        filled = {
            v: as_column(whole.columns[v])
            if v in self._real
            else self._labels[v].filled(frame.columns.get(v, absent), codes)
            for v, codes, before in zip(self._positions, whole.codes, rows.codes, strict=True)
            if before.min(initial=0) < 0 or v not in frame.columns
        }
        return frame.replacing(filled)

    def sample(
        self, n: int, *, seed: Seed = None, method: str = "exact", **options: Any
    ) -> pd.DataFrame:
        """`n` rows drawn from the model. With covariates, draw from `infer(covariates)`."""
        if self.inputs:
            raise UnsupportedError(
                f"this model is conditioned on {listing(self.inputs)}; "
                "give them, as in model.infer(covariates).sample(n)"
            )
        if self._compiled.field_variables or method != "exact":
            return self._sample_by(n, seed, method, options, self._compiled.is_normal_field)
        n, queries = check_draws(n, 4 * len(self._positions)), self._queries(method, options)
        rows = self._compiled.schema.read_one({}).select(np.zeros(n, np.int64))
        return as_frame(queries.descend(rows, generator(seed)))

    def describe(self) -> Description:
        description, real = super().describe(), self._real
        text = {
            v for f in self._factors for b in f.blocks for v in _text_inputs(b, self._positions)
        }
        columns = {v: "real" if v in real else kind for v, kind in description.columns.items()}
        inputs: Any = {name: "label" if name in text else "real" for name in self.inputs}
        strings = (v for f in self._factors for b in f.blocks for v in _strings(b) if v in inputs)
        cells = dict.fromkeys(strings, "text") | {v: "vector" for v in real if real[v].shape}
        return replace(
            description,
            columns={**columns, **inputs},
            inputs=self.inputs,
            cells=cells,
            undecided=self._undecided,
            generative=not inputs,
        )

    def _encoded(self, frames: Shards, settings: FitSettings) -> None:
        return None  # the fit reads them, with the covariates

    def _learn(
        self, frames: Shards, settings: FitSettings, shards: Shards | None
    ) -> tuple[dict[Label, Any], dict[str, Any]]:
        weights, results = RowFit(self._compiled, self._sized, frames, settings).run()
        return weights, {**results, "_by_pseudolikelihood": settings.pseudolikelihood}

    def _check(self) -> None:
        if self._is_fitted():
            self._fitted  # noqa: B018  (refuses weights that do not suit)

    def _read(self, data: Data, target: Label) -> MixedRows:
        return read_rows(Frame(data, self._positions, ignored=[target]), self._compiled)

    def _queries(self, method: str, options: dict[str, Any], n_jobs: int | None = None) -> Any:
        if sampler := self._sampler(method, options, n_jobs):
            return sampler
        options = with_jobs(options, n_jobs)
        is_normal = self._compiled.is_normal_field
        choose(method, options, real=is_normal)
        kind = NormalQueries if is_normal else RowQueries
        return kind(self._compiled, self._fitted, method, options)

    @cached_property
    def _network(self) -> Any:
        return None if self._compiled.field_variables else RowNetwork(self._compiled, self._fitted)

    @cached_property
    def _factors(self) -> Sequence[Factor]:
        """The family's, less what interventions replace."""
        held = self._graph.graph.get(INTERVENTIONS, {})
        return [self._held(factor, held) for factor in self.declared_factors()]

    def _held(self, factor: Factor, held: Mapping[Label, Any]) -> Factor:
        if len(factor.variables) != 1 or (variable := next(iter(factor.variables))) not in held:
            return factor
        if real := likelihoods_of([factor]):
            return Factor([variable], [], likelihood=real[variable])
        certain = np.full(len(self._labels[variable]), -np.inf)
        certain[self._labels[variable].code(held[variable])] = 0
        return Factor([variable], [Block(variable, [(variable,)], Fixed(certain))])

    @cached_property
    def _real(self) -> Mapping[Label, Any]:  # type: ignore[override]
        return likelihoods_of(self._factors)

    @cached_property
    def _undecided(self) -> set[Label]:
        """The nodes that are real only as they have no states yet."""
        if self._is_fitted():
            return set()
        nodes, said = self._graph.nodes, ("likelihood", "variance")
        bare = {v for v in self._real if all(nodes[v].get(name) is None for name in said)}
        states: Any = {v: [0, 1] for v in nodes if v in bare or v not in self._real} | self.states
        # The family may refuse stand-ins, for parameters that are already on the graph.
        with suppress(Exception), catch_warnings(action="ignore"):
            bare -= likelihoods_of(self._family.factors(self.graph, states)).keys()
        return bare

    @cached_property
    def _compiled(self) -> Form:
        if not self._has_states:
            unknown = (v for v in self._positions if v not in self._labels and v not in self._real)
            raise not_fitted(f"there are no states for {listing(unknown)}")
        return self._sized({})

    def _sized(self, shapes: Mapping[Label, Shape]) -> Form:
        return Form(self._factors, self._graph, self._labels, self._given_weights(), shapes)

    def _given_weights(self) -> Mapping[Label, Any]:
        given = super()._given_weights()
        if INTERVENTIONS in self._graph.graph:
            used = {
                b.name
                for f in self._factors
                for b in f.blocks
                if not isinstance(b.potential, Fixed)
            }
            given = {name: weights for name, weights in given.items() if name in used}
        return given

    @cached_property
    def _fitted(self) -> Fitted:
        if unknown := self._compiled.unknown():
            raise not_fitted(f"there are no parameters for {listing(unknown)}")
        return self._compiled.fitted()

    @cached_property
    def _plans(self) -> dict[Any, Any]:
        return {}

    def _is_fitted(self) -> bool:
        return self._has_states and not self._compiled.unknown()

    def _check_size(self) -> None:
        pass  # no table is larger than its blocks until there are rows

    @cached_property
    def _form(self) -> TableForm:
        if self._real or any(reads_inputs(b.potential) for f in self._factors for b in f.blocks):
            raise UnsupportedError(
                "this needs one set of tables over labels, and the model has covariates or real "
                "nodes; use infer or weights_, and save it as .gmexp or TOML"
            )
        return self._table_form(self._factors)

    @cached_property
    def _variables(self) -> Variables:
        if self._real:
            self._form  # noqa: B018  (says why there are none)
        return self._discrete_variables()


def _text_inputs(block: Block, nodes: Mapping[Label, int]) -> list[Label]:
    reads = getattr(getattr(block.potential, "kernel", None), "reads", "")
    return covariates_of([Factor([], [block])], nodes) if reads == "objects" else []


def _strings(block: Block) -> Iterator[Label]:
    """The inputs that a kernel of strings reads."""

    def under(kernel: Any, names: list[Any]) -> list[Any]:
        if not isinstance(kernel, Kernel) or kernel.reads != "objects":
            return []
        if kernel.columns is not None:
            names = [names[k] for k in kernel.columns if -len(names) <= k < len(names)]
        if isinstance(kernel, Spectrum):
            return names
        return [v for part in kernel.get_params(deep=False).values() for v in under(part, names)]

    if isinstance(potential := block.potential, Expansion):
        for scope in map(tuple, block.scopes):
            given = potential.inputs
            names = given[scope] if isinstance(given, Mapping) else given
            yield from under(potential.kernel, [*names, *scope * potential.joint])


def _log_probs(frame: Frame, queries: RowQueries) -> Floats:
    return queries.log_probs(read_rows(frame, queries.form))
