"""The model of `gmexp.chain(graph)`: any joint family, repeated along sequences."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd

from gmexp._base.caching import cached_property
from gmexp._base.checks import check_count, check_draws, first_true, generator
from gmexp._base.errors import DataError, NotFittedError, figure, listing, warn
from gmexp._base.memory import check_memory, check_rows
from gmexp._base.types import Floats, Label, Seed
from gmexp.data.frames import Frame
from gmexp.data.sequences import as_sequence, continued, sequence_frames
from gmexp.data.shards import Shards
from gmexp.data.states.variables import position_of
from gmexp.learning.settings import FitSettings
from gmexp.models.joint import unpickled
from gmexp.models.protocol import Description, Model, ModelFamily, family_named
from gmexp.optimize.report import FitReport
from gmexp.structure.graphs import copy_graph
from gmexp.structure.template import complete, lags_of

from .along import Along, OnlineFilter, UnrolledOnly
from .step import StepFamily, StepModel, fit_unrolled
from .unrolled import unrolled_graph


class ChainModel(Model):
    """A distribution over sequences, each a DataFrame whose rows are steps.

    A missing cell or column is unobserved. Where no exact filter applies, a directed model takes
    `particles`, a number, and a `seed`; its results have `attrs["exact"]` False, and warn
    unless `particles` was given.
    """

    def __init__(self, family: ModelFamily, graph: nx.Graph) -> None:
        complete(graph)
        self._family, self._state = family, dict[str, Any]()
        self._step: StepModel | None = None
        if family.real and not family.regressions:  # whose natural parameters have no rows
            family.check(graph)
            self._template = graph
        else:
            self._step = StepFamily(family.regressions() if family.real else family).build(graph)

    @property
    def graph(self) -> nx.Graph:
        """A copy of the template, with the current parameters."""
        return copy_graph(self._graph)

    @property
    def variables(self) -> list[Label]:
        """The nodes of one step, without the lags."""
        return list(self._positions)

    @property
    def states(self) -> dict[Label, list[Label]]:
        """Each discrete variable's states, where they are known."""
        known = {} if self._step is None else self._step.states
        return {v: list(known[v]) for v in self._positions if v in known}

    @property
    def inputs(self) -> list[Label]:
        """The covariates, which every step must have."""
        return [] if self._step is None else self._step.inputs

    @property
    def weights_(self) -> dict[Label, Any]:
        """Each block's weights by name, which all the steps share."""
        return self._one_step.weights_

    @property
    def n_parameters(self) -> int:
        """The number of free parameters, less those of lags that had too few sequences."""
        return self._one_step.n_parameters - (self._step.n_unlearnt if self._step else 0)

    @property
    def fit_report_(self) -> FitReport:
        """How the last fit ended."""
        if self._step is None and "fit_report_" not in self._state:
            raise NotFittedError("there is no fit_report_ until a fit")
        return self._state["fit_report_"] if self._step is None else self._step.fit_report_

    @property
    def search_report_(self) -> FitReport:
        """How the search ended, if `learn_structure` made the model."""
        if (report := self.saved_content()["state"].get("search_report_")) is None:
            raise NotFittedError("there is no search_report_ until a search by learn_structure")
        return report

    @search_report_.setter
    def search_report_(self, report: FitReport) -> None:
        self.set_state({**self.saved_content()["state"], "search_report_": report})

    @property
    def posterior_(self) -> dict[Label, Any]:
        """Each node's posterior, after a fit with a conjugate prior."""
        return self._one_step.posterior_

    @property
    def log_marginal_likelihood_(self) -> float:
        """The log marginal likelihood, after a fit in which each node had a conjugate prior."""
        return self._one_step.log_marginal_likelihood_

    def fit(
        self,
        sequences: Any,
        *,
        by: Label | None = None,
        prior: Any = None,
        sample_weight: Any = None,
        tol: float | None = None,
        max_iter: int = 1000,
        seed: Seed = 0,
        n_init: int | None = None,
        optimizer: str | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Learn the parameters in place, from a sequence, a list, or a frame that `by` divides.

        `sample_weight` has a weight for each sequence. `optimizer="lbfgs"` follows the exact
        gradient in place of EM, as a model with a hidden real state does anyway.
        """
        frames = sequence_frames(sequences, by, self._graph, self._lags, sample_weight)
        options = {"n_jobs": frames.task_jobs(n_jobs)}
        settings = FitSettings(prior, "exact", optimizer, tol, max_iter, seed, n_init, options)
        if not sum(frames.gather(len)):
            raise DataError("the data has no rows")
        if self._step is not None:
            self._step._fit(frames, settings)
        else:
            weights, results = fit_unrolled(self._family, self._graph, [], frames, settings)
            self._template = self.graph
            self._template.graph.pop("weights", None)
            self._family.write(self._template, weights)
            self._state = results
        vars(self).pop("_along", None)
        return self

    def filter(self, sequence: Any, v: Label, **options: Any) -> pd.DataFrame:
        """The distribution of `v` at each step, given the steps up to and including that one.

        The result has the sequence's index, and a column for each state, or `mean` and `variance`.
        """
        return self._along.beliefs(as_sequence(sequence), self._checked(v), False, **options)

    def smooth(self, sequence: Any, v: Label, **options: Any) -> pd.DataFrame:
        """The distribution of `v` at each step, given the whole sequence. See `filter`."""
        return self._along.beliefs(as_sequence(sequence), self._checked(v), True, **options)

    def forecast(self, sequence: Any, v: Label, steps: Any, **options: Any) -> pd.DataFrame:
        """The distribution of `v` at each of the next `steps`. See `filter`.

        `steps` is a number, or a frame of what is known of them, which a model with covariates
        needs. A regular index is continued.
        """
        past = as_sequence(sequence)
        if isinstance(steps, pd.DataFrame):
            future = steps
        elif self.inputs:
            raise DataError(f"give `steps` as a DataFrame of the coming {listing(self.inputs)}")
        else:
            count = check_count(steps, "steps")
            check_rows(count, 4 + 4 * len(self._graph), "a forecast")
            future = pd.DataFrame(index=continued(past.index, count))
        whole = past.reset_index(drop=True).reindex(range(len(past) + len(future)))
        for name in future.columns:
            both = [
                past[name] if name in past.columns else pd.Series([None] * len(past)),
                future[name],
            ]
            whole[name] = pd.concat(
                [part.astype(object) for part in both], ignore_index=True
            ).infer_objects()
        is_smoothed = not self._graph.is_directed()
        found = self._along.beliefs(whole, self._checked(v), is_smoothed, len(past), **options)
        return found.set_axis(future.index)

    def online(self, v: Label, **options: Any) -> OnlineFilter:
        """A filter of `v` that takes one new row at a time, in constant memory."""
        return self._along.online(self._checked(v), **options)

    def log_prob(
        self, sequences: Any, *, by: Label | None = None, n_jobs: int | None = None, **options: Any
    ) -> Floats:
        """Each sequence's log probability. An impossible one has -inf, and warns of its step."""
        frames = sequence_frames(sequences, by, self._graph, self._lags)
        return self._log_prob(frames, n_jobs, options)

    def aic(self, sequences: Any, *, by: Label | None = None) -> float:
        """Akaike's criterion, `2 * n_parameters - 2 * log_prob`; less is better."""
        return float(2 * self.n_parameters - 2 * self.log_prob(sequences, by=by).sum())

    def bic(self, sequences: Any, *, by: Label | None = None) -> float:
        """Schwarz's criterion, `log(steps) * n_parameters - 2 * log_prob`; less is better."""
        frames = sequence_frames(sequences, by, self._graph, self._lags)
        if not (steps := sum(frames.gather(len))):
            raise DataError("the data has no rows")
        return float(np.log(steps) * self.n_parameters - 2 * self._log_prob(frames, None, {}).sum())

    def impute(self, sequence: Any) -> pd.DataFrame:
        """The sequence with missing labels at their joint mode, and then numbers at their means."""
        return self._along.impute(as_sequence(sequence))

    def sample(self, n: Any, seed: Seed = None) -> pd.DataFrame:
        """One sequence of `n` steps. A model with covariates takes a DataFrame of them instead."""
        if not isinstance(n, pd.DataFrame):
            if self.inputs:
                raise DataError(
                    f"give a DataFrame of {listing(self.inputs)}, with a row for each step"
                )
            n = pd.DataFrame(index=range(check_draws(n, 30 * len(self._graph))))
        return self._along.sample(n[self.inputs], generator(seed))

    def unroll(self, n: int) -> Any:
        """An ordinary model, with nodes `(v, t)` from the earliest lag to `n - 1`."""
        n = check_count(n, "n", 1)
        check_memory(500 * len(self._graph) * n, f"unrolling {figure(n)} steps", "unroll fewer")
        return self._family.build(unrolled_graph(self._graph, n))

    def cpd(self, v: Label) -> pd.DataFrame:
        """The distribution of `v` given its parents; of a lag, its initial distribution."""
        return self._as_declared.cpd(v)

    def summary(self) -> str:
        """Text to print: each node's `cpd`, or the potentials of an undirected step."""
        text = self._as_declared.summary()
        return type(text)(repr(self)[1:-1] + text[text.index("\n") :])

    def save(self, path: Any) -> None:
        """Write a `.gmexp` file, or a TOML specification."""
        self._family.save_model(self, path)

    def describe(self) -> Description:
        graph, positions = self._graph, self._positions
        if self._step is None:
            columns: Any = dict.fromkeys(positions, "real")
            report = self._state.get("fit_report_")
            fitted = self._one_step.describe().fitted
            return Description(
                graph.graph["family"], "series", fitted, report, graph, columns, generative=True
            )
        step = self._step.describe()
        return replace(
            step,
            takes="series",
            columns={v: c for v, c in step.columns.items() if v not in self._lags},
            binned=[v for v in step.binned if v not in self._lags],
            cells={v: c for v, c in step.cells.items() if v not in self._lags},
            undecided=[v for v in step.undecided if v not in self._lags],
        )

    def saved_content(self) -> dict[str, Any]:
        return {
            "graph": self._graph,
            "state": self._state if self._step is None else self._step.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        if self._step is None:
            self._state = dict(state)
        else:
            self._step.set_state(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled(self._family, self.saved_content())

    def __repr__(self) -> str:
        longest = max((k for _, k in self._lags.values()), default=0)
        fitted = "" if self.describe().fitted else ", not fitted"
        family, count = self._graph.graph["family"], len(self._positions)
        return f"<{family} chain: {count} variables, lags up to {longest}{fitted}>"

    @property
    def _graph(self) -> nx.Graph:
        return self._template if self._step is None else self._step._graph

    @cached_property
    def _lags(self) -> dict[Label, tuple[Label, int]]:
        return lags_of(self._graph)

    @cached_property
    def _positions(self) -> dict[Label, int]:
        return {v: k for k, v in enumerate(self._graph) if v not in self._lags}

    @property
    def _one_step(self) -> Any:
        return self.unroll(1) if self._step is None else self._step

    @property
    def _as_declared(self) -> Any:
        """One step as an ordinary model, in the template's own names."""
        if self._step is not None:
            return self._step
        step = self.graph
        del step.graph["repeat"]
        return self._family.build(step)

    @cached_property
    def _along(self) -> Any:
        if self._step is not None:
            return Along(self._step, self._family)
        if not self._graph.is_directed():
            return UnrolledOnly(self._family, self._graph)
        plain = self._as_declared.plain_graph()
        plain.graph["repeat"] = self._graph.graph["repeat"]
        return family_named(plain.graph["family"]).build(plain)._along

    def _log_prob(self, frames: Shards, n_jobs: int | None, options: Mapping[str, Any]) -> Floats:
        found = frames.gather(_log_probs, self._along, frames.task_jobs(n_jobs), options)
        if doubts := [doubt for _, own in found for doubt in own]:
            more = f", as are {len(doubts) - 1:,} more" * (len(doubts) > 1)
            warn(f"{doubts[0]}{more}", UserWarning)
        return np.concatenate([logs for logs, _ in found])

    def _checked(self, v: Label) -> Label:
        position_of(v, self._positions)
        return v


def _log_probs(
    frame: Frame, along: Any, n_jobs: int | None, options: Mapping[str, Any]
) -> tuple[Floats, list[str]]:
    """Each sequence's, and where the impossible ones fail."""
    is_plain = isinstance(along, Along) and not options
    if is_plain and (totals := along.markov_logs(frame, n_jobs)) is not None:
        return totals, []
    steps, logs, doubts, start = along.step_logs(frame, n_jobs, **options), [], [], 0
    if np.isfinite(steps).all():
        lengths = np.array([length for _, length in frame.sequences], int)
        sums = np.zeros(len(lengths))
        sums[lengths > 0] = np.add.reduceat(steps, (lengths.cumsum() - lengths)[lengths > 0])
        return sums, []
    for name, length in frame.sequences:
        own = steps[start : start + length]
        if at := first_true(own == -np.inf):
            doubts.append(
                f"the sequence {name!r} is impossible from step {at[0]} "
                f"({frame.place(start + at[0])})"
            )
        logs.append(-np.inf if at else own.sum())
        start += length
    return np.array(logs), doubts
