"""One step of a chain as a model of its own, which is what a chain's `fit` changes."""

from dataclasses import replace
from typing import Any

import networkx as nx
import numpy as np

from gmexp._base.errors import DataError, TooLargeError, UnsupportedError
from gmexp._base.types import Label
from gmexp.data.frames import Frame
from gmexp.data.shards import Shards
from gmexp.inference.time.batch import SwitchingError
from gmexp.inference.time.queries import ChainQueries
from gmexp.learning.chains.declared_fit import fit_declared
from gmexp.learning.rows.fit import RowFit
from gmexp.learning.settings import FitSettings
from gmexp.models.rowwise import RowModel
from gmexp.potentials.form import Form
from gmexp.structure.template import complete, lags_of

from .unrolled import Delegate, unrolled_graph


class StepFamily(Delegate):
    def build(self, graph: nx.Graph) -> "StepModel":
        complete(graph)
        self.family.check(graph)
        model = StepModel(self, graph)
        model._check()
        return model


class StepModel(RowModel):
    """Its rows have times, and its lagged nodes take their values from earlier rows."""

    _RESULTS = (*RowModel._RESULTS, "n_unlearnt")
    n_unlearnt = 0  # parameters of lags that the last fit left as they were

    def chain_queries(self, n_jobs: int | None = None) -> ChainQueries:
        return ChainQueries(self._compiled, self._fitted, "exact", {"n_jobs": n_jobs})

    def _learn(
        self, frames: Shards, settings: FitSettings, shards: Shards | None
    ) -> tuple[dict[Label, Any], dict[str, Any]]:
        if settings.method != "exact":
            raise UnsupportedError(
                "a chain is fitted with exact inference; see unroll for the rest"
            )
        if found := fit_declared(self._compiled, frames, settings):
            weights, results = found
            if settings.prior is not None:  # the general fit gives posteriors, and takes no step
                form = Form(self._factors, self._graph, self._labels, weights)
                still = replace(settings, max_iter=0)
                results = RowFit(form, self._sized, frames, still).run()[1] | results
            return weights, results
        try:
            return super()._learn(frames, settings, shards)
        except (SwitchingError, TooLargeError) as error:
            try:  # where few values are missing, the unrolled model is narrow
                return fit_unrolled(self._family.family, self._graph, self.inputs, frames, settings)  # type: ignore[attr-defined]
            except TooLargeError:
                raise type(error)(f"{error}, so this model cannot be fitted exactly") from None


def fit_unrolled(
    family: Any, template: nx.Graph, inputs: list[Label], frames: Shards, settings: FitSettings
) -> tuple[dict[Label, Any], dict[str, Any]]:
    """Fit the model of the longest sequence, with a row for each. Return weights and results."""
    if type(frames) is not Shards:
        raise UnsupportedError("this chain is fitted unrolled, which cannot be done on Dask")
    frame = frames.parts[0].with_columns(inputs)
    lengths, lags = np.array([length for _, length in frame.sequences]), lags_of(template)
    if np.ptp(lengths) and not template.is_directed():
        raise DataError(
            "this undirected chain is fitted unrolled, so its sequences need one length"
        )
    graph, starts = unrolled_graph(template, int(lengths.max())), lengths.cumsum() - lengths
    columns = {node: np.full(len(lengths), None) for node in graph}
    for name, column in frame.columns.items():
        cells = np.fromiter([*column, None], object, len(frame) + 1)
        for t in range(lengths.max()) if name not in lags else ():
            beyond = starts if name in inputs else -1  # a covariate is never missing
            columns[name, t] = cells[np.where(t < lengths, starts + t, beyond)]
    weights = None if frame.weights is None else frame.weights[starts]
    model = family.build(graph)
    model = model._fit(Shards([Frame(columns, list(graph), (), weights)]), settings)
    return model.graph.graph["weights"], {"fit_report_": model.fit_report_}
